"""Filling an entry's inputs with an administrator's values.

Only the administrator's own `${...}` are references. A publisher's text always stays text.
"""

import re
from collections.abc import Mapping
from itertools import groupby

from msgspec import Struct

from mcpyard.config.launch import REFERENCE
from mcpyard.core.faults import Invalid
from mcpyard.core.secrets import is_secret_name
from mcpyard.registry.document import Input, Templated
from mcpyard.registry.validation import PLACEHOLDER, check_text

Values = Mapping[str, str | list[str]]

_HIDDEN = "********"
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")


class Variable(Struct, rename="camel"):
    """Something that an administrator can supply."""

    name: str
    description: str
    is_required: bool
    is_secret: bool
    is_set: bool
    format: str
    default: str | None
    choices: list[str]

    @property
    def is_missing(self) -> bool:
        return self.is_required and not self.is_set and self.default is None


class Piece(Struct, frozen=True):
    text: str
    is_reference: bool = False
    is_secret: bool = False


class Word(Struct):
    """An argument, an address, or the value of a variable or header."""

    pieces: list[Piece]

    @classmethod
    def of(cls, text: str) -> "Word":
        if not text.isprintable():
            raise Invalid("", f"The entry has control characters in {text[:80]!a}.")
        return cls([Piece(text)])

    @property
    def shown(self) -> str:
        return "".join(_HIDDEN if piece.is_secret else piece.text for piece in self.pieces)

    @property
    def configured(self) -> str:
        """As a configuration would have it."""
        written = meant = ""
        for is_reference, run in groupby(self.pieces, lambda piece: piece.is_reference):
            texts = [piece.text for piece in run]
            text = "".join(texts)
            written += text if is_reference else REFERENCE.sub(lambda m: f"${m[0]}", text)
            meant += "\0" * len(texts) if is_reference else text
        # Text on either side of a reference could join up into another, or swallow it.
        if REFERENCE.sub(lambda m: m[0][1:] if m[1] else "\0", written) != meant:
            raise Invalid("", f"In {self.shown!r}, the entry's text would change a reference.")
        return written


class InputForm:
    """Notes each variable as it is asked for. Inputs of one name share one value."""

    def __init__(self, values: Values, prefix: str = "") -> None:
        self.variables: dict[str, Variable] = {}
        self.secrets: dict[str, list[Word]] = {}
        self._values = values
        self._prefix = prefix

    def words(self, name: str, wanted: Templated, *, repeated: bool = False) -> list[Word]:
        """One for each time that the input appears, so none if it is optional and not given."""
        if wanted.value is None:
            return self._ask(name, wanted, wanted, repeated=repeated)
        parts = []
        for number, text in enumerate(PLACEHOLDER.split(wanted.value)):
            if number % 2 and (variable := wanted.variables.get(text)):
                fixed = [] if variable.value is None else [Word.of(variable.value)]
                parts.append(fixed or self._ask(text, variable, wanted, repeated=repeated))
            else:
                parts.append([Word.of(f"{{{text}}}" if number % 2 else text)])
        times = max(map(len, parts)) if all(parts) else 0
        if times and any(len(part) not in (1, times) for part in parts):
            raise Invalid(self._prefix + name, "give each of its variables equally often.")
        return [
            Word([piece for part in parts for piece in part[n % len(part)].pieces])
            for n in range(times)
        ]

    def _ask(self, name: str, wanted: Input, within: Input, *, repeated: bool) -> list[Word]:
        label = Word.of(self._prefix + name).shown
        given = self._values.get(label, [])
        texts = [given] if isinstance(given, str) else given
        variable = self.variables.setdefault(
            label,
            Variable(
                name=label,
                description=wanted.description or within.description,
                is_required=False,
                is_secret=is_secret_name(name),
                is_set=bool(texts),
                format=wanted.format,
                default=wanted.default,
                choices=wanted.choices,
            ),
        )
        variable.is_secret |= wanted.is_secret or within.is_secret
        is_required = wanted.is_required or within.is_required
        if is_required:
            variable.is_required, variable.default = True, wanted.default
        if len(texts) > 1 and not repeated:
            raise Invalid(label, "it takes one value.")
        if texts:
            return [self._supplied(variable, text) for text in texts]
        if wanted.default is not None:
            return [Word.of(wanted.default)]
        return [Word.of(f"<{label}>")] if is_required else []

    def _supplied(self, variable: Variable, text: str) -> Word:
        check_text(text, variable.name)
        is_secret = variable.is_secret or ("://" in text and "@" in text)
        pieces, end = [], 0
        for match in REFERENCE.finditer(text):
            literal = text[end : match.start()] + (match[0][1:] if match[1] else "")
            pieces += [Piece(literal, is_secret=is_secret)] if literal else []
            if not match[1]:  # Its default is as secret as a value.
                pieces.append(Piece(match[0], True, is_secret and ":-" in match[2]))
            end = match.end()
        pieces += [Piece(text[end:], is_secret=is_secret)] if text[end:] else []
        if not any(piece.is_reference for piece in pieces):
            _check_value(variable, text)
        word = Word(pieces)
        if is_secret and text:
            self.secrets.setdefault(variable.name, []).append(word)
        return word


def _check_value(variable: Variable, text: str) -> None:
    choices = variable.choices or (["true", "false"] if variable.format == "boolean" else [])
    if choices and text not in choices:
        raise Invalid(variable.name, f"it must be one of {', '.join(map(repr, choices))}.")
    if variable.format == "number" and not _NUMBER.fullmatch(text):
        raise Invalid(variable.name, "it must be a number.")
