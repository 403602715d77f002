"""From parsed data to the model, with errors that name the key and never show the value."""

import json
import re
from collections.abc import Iterable
from decimal import Decimal
from difflib import get_close_matches
from functools import cache
from typing import Any

import msgspec
from msgspec import inspect

from mcpyard.config.jsonc import DuplicateKey
from mcpyard.config.model import NAME_PATTERN, ServerEntry, legal
from mcpyard.era.revisions import REVISIONS
from mcpyard.wire.errors import ConfigError
from mcpyard.wire.methods import SEPARATOR

_WHERE_GUARDS_GO = 'Its own "sandbox" goes in a server\'s entry, and "policy" beside "mcpServers".'
_exactly = msgspec.json.Encoder(decimal_format="number").encode
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


@cache
def keys_of(model: type) -> dict[str, inspect.Type]:
    info = inspect.type_info(model)
    assert isinstance(info, inspect.StructType)
    return {field.encode_name: field.type for field in info.fields}


def plain_spelling(key: str) -> str:
    return re.sub(r"[-_\s]", "", key).lower()


def suggestion(name: str, known: Iterable[str]) -> str:
    return "".join(f' Did you mean "{m}"?' for m in get_close_matches(name, known, 1, 0.7))


def unused(key: str, known: Iterable[str]) -> str:
    return f'"{key}" is not a key that mcpyard uses.{suggestion(key, known)}'


def refuse_guards(fields: dict[str, Any], *guards: str) -> None:
    """Ignoring a guard would leave open what the user meant to close."""
    for key, value in fields.items():
        if plain_spelling(key) in map(plain_spelling, guards) and value not in (None, False, []):
            raise ConfigError(f': mcpyard cannot enforce "{key}" here. {_WHERE_GUARDS_GO}')


def checked(value: Any, kind: inspect.Type, key: str) -> Any:
    """The value as plain data of that kind. The error's text continues a sentence about a place."""
    if isinstance(value, DuplicateKey):
        raise ConfigError(f', key "{key}": it is given twice. Keep one.')
    match kind:
        case inspect.Metadata():
            return checked(value, kind.type, key)
        case inspect.UnionType():  # Always with None, which stands for a key that is left out.
            return checked(value, kind.types[0], key)
        case inspect.StructType() if isinstance(value, dict):
            known = keys_of(kind.cls)
            if stray := next((name for name in value if name not in known), None):
                raise ConfigError(f', key "{key}": {unused(stray, known)}')
            return _whole(
                {n: checked(v, known[n], f"{key}.{n}") for n, v in _given(value)}, kind, key
            )
        case inspect.AnyType():
            return msgspec.json.decode(_exactly(value))
        case inspect.DictType() if isinstance(value, dict):
            is_text = isinstance(kind.value_type, inspect.StrType)  # Then null means unset.
            return {
                _name(n, kind.key_type, key): checked(v, kind.value_type, f"{key}.{n}")
                for n, v in (_given(value) if is_text else value.items())
            }
        case inspect.ListType() if isinstance(value, list):
            return [checked(v, kind.item_type, f"{key}[{n}]") for n, v in enumerate(value)]
    try:
        return _scalar(value, kind)
    except (ValueError, ArithmeticError):
        raise ConfigError(f', key "{key}": it must be {_described(kind)}.') from None


def _name(name: str, kind: inspect.Type, key: str) -> str:
    text: str = checked(name, inspect.StrType(), key)
    if isinstance(kind, inspect.StrType) and kind.pattern and not re.fullmatch(kind.pattern, text):
        raise ConfigError(f', key "{key}": the name {text[:80]!r} must be {_described(kind)}.')
    return text


def _whole(fields: dict[str, Any], kind: inspect.StructType, key: str) -> dict[str, Any]:
    """For what no single key shows: one that is missing, or two that clash."""
    for field in kind.fields:
        if field.required and field.encode_name not in fields:
            raise ConfigError(f', key "{key}": it needs "{field.encode_name}".')
    try:
        msgspec.convert(fields, kind.cls)
    except msgspec.ValidationError as error:
        raise ConfigError(f', key "{key}": {str(error).rstrip(".")}.') from None
    return fields


def _given(fields: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in fields.items() if value is not None]


def _scalar(value: Any, kind: inspect.Type) -> Any:
    match kind:
        case inspect.StrType() if isinstance(value, int | float | Decimal):
            # People write a port as a number, though a process only takes text.
            return json.dumps(value) if isinstance(value, bool) else str(value)
        case inspect.StrType() if isinstance(value, str) and not _NOT_TEXT.search(value):
            return value
        case inspect.LiteralType() if value in kind.values:
            return value
        case inspect.BoolType():
            return msgspec.convert(value, bool, strict=False)
        case inspect.IntType() | inspect.FloatType():
            number = msgspec.convert(value, float, strict=False)
            above = number > kind.gt if kind.gt is not None else number >= _or(kind.ge, number)
            whole = number == int(number)
            if above and number <= _or(kind.le, number):
                if whole:
                    return int(number)
                if isinstance(kind, inspect.FloatType):
                    return number
    raise ValueError


def _or(bound: float | None, number: float) -> float:
    return number if bound is None else bound


def _described(kind: inspect.Type) -> str:
    match kind:
        case inspect.LiteralType():
            return " or ".join(f'"{value}"' for value in kind.values)
        case inspect.IntType() | inspect.FloatType():
            bounds = {"above": kind.gt, "at least": kind.ge, "at most": kind.le}
            noun = "a whole number" if isinstance(kind, inspect.IntType) else "a number"
            return ", ".join([noun, *(f"{w} {n}" for w, n in bounds.items() if n is not None)])
        case inspect.BoolType():
            return "true or false"
        case inspect.ListType():
            return 'a list, as in ["one", "two"]'
        case inspect.StrType() if kind.pattern == NAME_PATTERN:
            return "1 to 64 letters, digits, - and _, beginning with a letter or a digit"
        case inspect.StrType():
            return "text"
    return 'an object, as in {"name": ...}'


def checked_entry(fields: dict[str, Any]) -> ServerEntry:
    """`fields` has only keys of the model."""
    data = {key: checked(value, keys_of(ServerEntry)[key], key) for key, value in _given(fields)}
    entry = msgspec.convert(data, ServerEntry)
    if fault := _contradiction(entry):
        raise ConfigError(f": {fault}")
    return entry


def _contradiction(entry: ServerEntry) -> str | None:
    if sum(map(bool, (entry.command, entry.url, entry.builtin))) != 1:
        return 'it needs exactly one of "command", "url" and "builtin".'
    if entry.type and not (entry.command if entry.type == "stdio" else entry.url):
        return f'"type": "{entry.type}" needs a "{"command" if entry.type == "stdio" else "url"}".'
    if entry.url and not entry.url.lower().startswith(("http://", "https://", "${")):
        return '"url" must begin with http:// or https://.'
    if entry.protocol is not None and entry.protocol not in REVISIONS:
        return f'"protocol" must be one of {", ".join(REVISIONS)}.'
    if entry.prefix and (legal(entry.prefix) != entry.prefix or entry.prefix.endswith(SEPARATOR)):
        return f'"prefix" may hold letters, digits, _ and -, and gets its {SEPARATOR} by itself.'
    return None
