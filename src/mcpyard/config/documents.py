"""A JSON or TOML file as text and as data, and changes that keep the two in step."""

import codecs
import json
import math
import os
import re
import stat
from collections.abc import Callable, Mapping
from contextlib import suppress
from difflib import SequenceMatcher
from functools import reduce
from pathlib import Path
from typing import Any

from mcpyard.config import jsonc
from mcpyard.config.jsonc import Keys
from mcpyard.wire.errors import ConfigError

MAX_FILE_BYTES = 128 * 1024 * 1024  # Claude Code keeps its history in the same file.

# What comes along when text is copied from a web page or a chat.
_PASTED = (
    (r"(?m)^\s*```", "Remove the lines that begin with ```."),
    ("[\u201c\u201d]", 'It has a typographic quote, where a plain " may be meant.'),
    ("\xa0", "It has a no-break space, where a plain one may be meant."),
)


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            # A read sets aside all that it is asked for, and a pipe does not know its size.
            data = file.read(min(status.st_size, limit) + 1)
            if not stat.S_ISREG(status.st_mode):
                data += file.read(limit)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"{path} cannot be read: {reason}.") from None
    if len(data) > limit:
        raise ConfigError(f"{path} is over the limit of {limit:,} bytes.")
    return data


def decoded(path: Path, data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8. Save it again in that encoding.") from None


class Document:
    def __init__(self, path: Path, raw: bytes) -> None:
        self.path = path
        self.raw = raw
        self.is_toml = path.suffix.lower() == ".toml"
        self.text = decoded(path, raw)
        self.data = self._parsed()

    @classmethod
    def read(cls, path: Path) -> "Document":
        return cls(path, read_bytes(path))

    @classmethod
    def read_if_there(cls, path: Path) -> "Document":
        return cls.read(path) if os.path.exists(path) else cls(path, b"")

    def _parsed(self) -> dict[str, Any]:
        try:
            data = _toml_loads(self.text) if self.is_toml else jsonc.loads(self.text)
        except RecursionError:
            raise ConfigError(f"{self.path} is nested too deeply to be a configuration.") from None
        except (ValueError, ArithmeticError) as error:
            kind = "TOML" if self.is_toml else "JSON"
            hint = "".join(f" {words}" for sign, words in _PASTED if re.search(sign, self.text))
            raise ConfigError(f"{self.path} is not valid {kind}: {error}.{hint}") from None
        if not isinstance(data, dict):
            raise ConfigError(f"{self.path} must hold one object, between {{ and }}.")
        return data

    def get(self, *keys: str) -> Any:
        value: Any = self.data
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
            if isinstance(value, jsonc.DuplicateKey):
                raise ConfigError(f'{self.path}: "{key}" is given twice. Merge the two.')
        return value

    def with_value(self, keys: Keys, value: Any) -> "Document":
        return self.edited({keys: value})

    def without(self, keys: Keys) -> "Document":
        return self.edited({keys: None})

    def edited(self, changes: Mapping[Keys, Any]) -> "Document":
        """None removes a member. The result, read again, must differ in those places only."""
        changes = {keys: value for keys, value in changes.items() if self._differs(keys, value)}
        if not changes:
            return self
        put = _toml_with_value if self.is_toml else jsonc.with_value
        drop = _toml_without if self.is_toml else jsonc.without
        with suppress(ConfigError, ValueError):
            text = self.text
            for keys, value in changes.items():
                text = drop(text, keys) if value is None else put(text, keys, value)
            changed = self._with_text(text)
            old, new = (reduce(_apart_from, changes, d.data) for d in (self, changed))
            is_set = all(v is None or changed.get(*k) is not None for k, v in changes.items())
            if old == new and is_set and text != self.text:
                # A key that was given twice goes twice.
                return changed.edited({k: v for k, v in changes.items() if v is None})
        raise ConfigError(
            f"{self.path} is laid out so that {', '.join(map('.'.join, changes))} cannot be "
            "changed safely. Nothing was written; make the change in an editor."
        )

    def _differs(self, keys: Keys, value: Any) -> bool:
        for depth in range(1, len(keys)):
            if not isinstance(self.get(*keys[:depth]), dict | None):
                raise ConfigError(
                    f'{self.path}: "{keys[depth - 1]}" must be an object that maps names to '
                    "values before the file can be edited."
                )
        if value is None:
            return keys[-1] in (self.get(*keys[:-1]) or {})
        return bool(self.get(*keys) != value)

    def _with_text(self, text: str) -> "Document":
        encoding = json.detect_encoding(self.raw)
        if self.raw.startswith(codecs.BOM_UTF16_BE):  # The codec would write this machine's order.
            encoding, text = "utf-16-be", f"\ufeff{text}"
        return Document(self.path, text.encode(encoding, "backslashreplace"))


def _apart_from(data: Any, keys: Keys) -> dict[str, Any]:
    rest = dict(data or {})
    inner = rest.pop(keys[0], None)
    if keys[1:] and (inner := _apart_from(inner, keys[1:])):
        rest[keys[0]] = inner
    return rest


def _toml_loads(text: str) -> dict[str, Any]:
    import tomllib

    # Always the same NaN, or no document with one would equal itself.
    return tomllib.loads(text, parse_float=lambda word: math.nan if "nan" in word else float(word))


def _toml_with_value(text: str, keys: Keys, value: Any) -> str:
    """A new table goes last, where it parts no comment from its subject."""
    import tomlkit

    if isinstance(value, dict):
        newline = "\r\n" if "\r\n" in text else "\n"
        gap = newline * (0 if not text else 1 if text.endswith("\n") else 2)
        table = tomlkit.dumps(jsonc.nested(keys, value)).replace("\n", newline)
        with suppress(ValueError):  # The table exists, or its parent is an inline one.
            _toml_loads(appended := text + gap + table)
            return appended
    return _toml_edited(text, lambda document: _put(document, keys, value))


def _toml_without(text: str, keys: Keys) -> str:
    return _toml_edited(text, lambda document: _drop(document, keys))


def _toml_edited(text: str, change: Callable[[Any], None]) -> str:
    import tomlkit

    is_crlf = 0 < text.count("\r\n") == text.count("\n")
    text = text.replace("\r\n", "\n") if is_crlf else text
    try:
        document = tomlkit.parse(text)
        change(document)
    except tomlkit.exceptions.TOMLKitError as error:
        raise ValueError(error) from None
    old, new = text.splitlines(True), document.as_string().splitlines(True)
    # tomlkit drops a table along with the comments that introduce the next one.
    lines = []
    for kind, a, b, c, d in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if kind == "delete":
            lines += [line for line in old[a:b] if line.lstrip().startswith("#")]
        lines += new[c:d]
    return "".join(lines).replace("\n", "\r\n" if is_crlf else "\n")


def _put(table: Any, keys: Keys, value: Any) -> None:
    while keys[1:] and keys[0] in table:
        table, keys = table[keys[0]], keys[1:]
    table[keys[0]] = jsonc.nested(keys[1:], value)


def _drop(table: Any, keys: Keys) -> None:
    for key in keys[:-1]:
        table = table[key]
    del table[keys[-1]]
