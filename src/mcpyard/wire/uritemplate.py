"""Matching a URI against an RFC 6570 template, without backtracking.

Libraries for RFC 6570 only expand, and a regular expression built from a server's template can be
made to backtrack for ever. So one pass from the right finds where each variable could end, and one
from the left takes the first such place.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from urllib.parse import parse_qsl, unquote

from msgspec import Struct

MAX_URI_LENGTH = 16 * 1024

_EXPRESSION = re.compile(r"\{([+#./;?&]?)([^{}]*)\}")
_VARIABLE = re.compile(r"([\w.%-]+)(\*|:\d+)?")
_DELIMITER = re.compile(r"[/?#]")


class _Slot(Struct):
    name: str
    spans_segments: bool
    after: str = ""


class UriTemplate:
    def __init__(self, text: str) -> None:
        """Raises ValueError if the text is not a template."""
        self.text = text
        self.query_names: list[str] = []
        self._start = ""
        self._slots: list[_Slot] = []
        position = 0
        for expression in _EXPRESSION.finditer(text):
            self._add_literal(text[position : expression.start()])
            self._add_expression(expression[1], expression[2])
            position = expression.end()
        self._add_literal(text[position:])

    @property
    def names(self) -> list[str]:
        return [slot.name for slot in self._slots] + self.query_names

    def _add_literal(self, literal: str) -> None:
        if "{" in literal or "}" in literal:
            raise ValueError(f"{self.text!r} has an unmatched brace")
        if self._slots:
            self._slots[-1].after += literal
        else:
            self._start += literal

    def _add_expression(self, operator: str, variables: str) -> None:
        for index, variable in enumerate(variables.split(",")):
            parsed = _VARIABLE.fullmatch(variable.strip())
            if not parsed:
                raise ValueError(f"{self.text!r} has an invalid variable {variable!r}")
            name = parsed[1]
            if operator in ("?", "&"):
                self.query_names.append(name)
                continue
            if operator == ";":
                self._add_literal(f";{name}=")
            elif operator in (".", "/"):
                self._add_literal(operator)
            else:
                self._add_literal("," if index else operator.strip("+"))
            self._slots.append(_Slot(name, operator in ("+", "#") or parsed[2] == "*"))

    def match(self, uri: str) -> dict[str, str] | None:
        """The decoded variables, or None if the URI does not fit. Query variables are optional."""
        if len(uri) > MAX_URI_LENGTH:
            return None
        values: dict[str, str] = {}
        if self.query_names:
            path, _, query = uri.partition("?")
            pairs = parse_qsl(query.replace("+", "%2B"), keep_blank_values=True)
            values = {name: value for name, value in pairs if name in self.query_names}
            # A template may fix the start of its query: `?fixed=1{&more}`.
            uri = uri.partition("&")[0] if "?" in self._literals() else path
        if not uri.startswith(self._start):
            return None
        if not self._slots:
            return values if uri == self._start else None
        delimiters = [found.start() for found in _DELIMITER.finditer(uri)] + [len(uri)]

        def end_of(slot: _Slot, ends: list[int], start: int) -> int | None:
            limit = len(uri) if slot.spans_segments else delimiters[bisect_left(delimiters, start)]
            index = bisect_right(ends, start)
            return ends[index] if index < len(ends) and ends[index] <= limit else None

        last = self._slots[-1]
        places = [(last, [len(uri) - len(last.after)] if uri.endswith(last.after) else [])]
        for slot in reversed(self._slots[:-1]):
            following = places[-1]
            if not following[1]:
                return None
            found = _occurrences(slot.after, uri)
            places.append((slot, [at for at in found if end_of(*following, at + len(slot.after))]))
        position = len(self._start)
        for slot, ends in reversed(places):
            end = end_of(slot, ends, position)
            if end is None:
                return None
            values[slot.name] = unquote(uri[position:end])
            position = end + len(slot.after)
        return values

    def _literals(self) -> str:
        return self._start + "".join(slot.after for slot in self._slots)


def _occurrences(part: str, text: str) -> Iterator[int]:
    position = -1
    while (position := text.find(part, position + 1)) >= 0:
        yield position
