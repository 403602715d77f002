"""Matching a URI against an RFC 6570 template, in time linear in the URI's length.

Libraries for RFC 6570 only expand, and a regular expression built from a server's template can be
made to backtrack for ever. So the URI is cut at the template's literal parts: the last of them
must end it, and each other one is taken where it first fits.
"""

import re
from urllib.parse import parse_qsl, unquote

from msgspec import Struct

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
        values: dict[str, str] = {}
        if self.query_names:
            path, _, query = uri.partition("?")
            pairs = parse_qsl(query.replace("+", "%2B"), keep_blank_values=True)
            values = {name: value for name, value in pairs if name in self.query_names}
            # A template may fix the start of its query: `?fixed=1{&more}`.
            uri = uri.partition("&")[0] if "?" in self._literals() else path
        if not uri.startswith(self._start):
            return None
        position = len(self._start)
        for slot in self._slots:
            if slot is self._slots[-1]:
                end = len(uri) - len(slot.after) if uri.endswith(slot.after) else -1
            else:
                end = uri.find(slot.after, position + 1)
            if end <= position or (
                not slot.spans_segments and _DELIMITER.search(uri, position, end)
            ):
                return None
            values[slot.name] = unquote(uri[position:end])
            position = end + len(slot.after)
        return values if position == len(uri) else None

    def _literals(self) -> str:
        return self._start + "".join(slot.after for slot in self._slots)
