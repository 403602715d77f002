"""Checking a tool's arguments, after mending the slips that can mean only one thing."""

from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Raw

from mcpyard.core.call import Call
from mcpyard.core.exchange import Exchange
from mcpyard.core.references import follow
from mcpyard.core.validation import SchemaCheck
from mcpyard.wire.fields import as_raw, plain
from mcpyard.wire.jsonrpc import too_deep

# Decimals keep every digit that the client sent.
_decode = msgspec.json.Decoder(float_hook=Decimal).decode
_encode = msgspec.json.Encoder(decimal_format="number").encode
_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    Decimal: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MAX_CHOICES = 64
_MAX_DEPTH = 32


class UnfitArguments(Exception):
    pass


def _read(given: Any) -> Any:
    try:
        arguments = None if given is None else _decode(as_raw(given))
    except (ValueError, ArithmeticError):
        raise UnfitArguments("They hold a number that is out of range.") from None
    return {} if arguments is None else arguments


def decoded_arguments(call: Call) -> Any:
    """The call is left with just what is returned, so a key that came twice cannot differ."""
    arguments = _read(call.params.get("arguments"))
    if "arguments" in call.params:
        call.params["arguments"] = Raw(_encode(arguments))
    return arguments


class ArgumentCheck:
    """Compiled at the first call, since most tools in a catalogue are never called."""

    def __init__(self, schema: Any) -> None:
        self._source = schema
        self._schema: dict[str, Any] = {}
        self._check: SchemaCheck | None = None
        self._fault: str | None = None

    def compile(self) -> str | None:
        """Why arguments cannot be checked against this schema, or None."""
        if self._check is None and self._fault is None:
            self._schema = plain(self._source)
            try:
                self._check = SchemaCheck(self._schema)
            except ValueError as fault:
                self._fault = str(fault)
        return self._fault

    def apply(self, given: Any, exchange: Exchange | None = None) -> Raw:
        """The arguments to forward: those that were checked, so with no key twice."""
        arguments = _read(given)
        self.compile()
        if self._check is not None and not self._check.accepts(arguments):
            arguments = self._mend(arguments, [self._schema], 0)
            if problems := self._check.problems(arguments):
                raise UnfitArguments(" ".join(problems))
            if exchange:
                exchange.notes += ("The arguments were mended to fit the tool's schema.",)
        return Raw(_encode(arguments))

    def _mend(self, value: Any, schemas: list[Any], depth: int) -> Any:
        choices = self._choices(schemas)
        if choices is None or depth > _MAX_DEPTH:
            return value
        allowed = set().union(*map(_types_of, choices))
        if not _fits(value, allowed):
            value = _converted(value, allowed)
        if isinstance(value, dict):
            return self._mend_object(value, [c for c in choices if "object" in _types_of(c)], depth)
        if isinstance(value, list):
            items = [choice.get("items") for choice in choices if "array" in _types_of(choice)]
            return [self._mend(item, items, depth + 1) for item in value]
        return value

    def _mend_object(self, value: dict[str, Any], choices: list[dict[str, Any]], depth: int) -> Any:
        mended = {}
        for key, member in value.items():
            schemas = [s for choice in choices if (s := _member_schema(choice, key)) is not None]
            if member is None and not any(key in (c.get("required") or ()) for c in choices):
                inner = self._choices(schemas)
                if inner is not None and not any("null" in _types_of(choice) for choice in inner):
                    continue  # Some providers make a model send null for what it leaves out.
            mended[key] = self._mend(member, schemas, depth + 1)
        return mended

    def _choices(self, schemas: list[Any]) -> list[dict[str, Any]] | None:
        """The plain schemas that a value might have to fit, or None if it could be anything."""
        pending = list(schemas)
        found: list[dict[str, Any]] = []
        for _ in range(_MAX_CHOICES):
            if not pending:
                return found or None
            schema = pending.pop()
            if not isinstance(schema, dict):
                return None
            parts = [p for key in ("anyOf", "oneOf", "allOf") for p in schema.get(key, [])]
            parts += [follow(self._schema, schema["$ref"])] if "$ref" in schema else []
            if _types_of(schema):
                found.append(schema)
                parts = [p for p in parts if isinstance(p, dict) and (_types_of(p) or "$ref" in p)]
            elif not parts:
                return None
            pending += parts
        return None


def _types_of(schema: dict[str, Any]) -> set[str]:
    if stated := schema.get("type"):
        return set(stated) if isinstance(stated, list) else {stated}
    options = schema.get("enum", [schema["const"]] if "const" in schema else [])
    kinds = {_TYPES.get(type(option), "number") for option in options}
    return kinds or ({"object"} if "properties" in schema else set())


def _member_schema(schema: dict[str, Any], key: str) -> Any:
    if key in schema.get("properties", {}):
        return schema["properties"][key]
    other = schema.get("additionalProperties")
    return other if isinstance(other, dict) and "patternProperties" not in schema else None


def _fits(value: Any, allowed: set[str]) -> bool:
    kind = _TYPES[type(value)]
    return kind in allowed or (kind == "integer" and "number" in allowed)


def _converted(value: Any, allowed: set[str]) -> Any:
    if type(value) is int and "string" in allowed:
        return str(value)
    if not isinstance(value, str) or too_deep(value.encode()):
        return value
    try:
        parsed = _decode(value)
    except (ValueError, ArithmeticError):
        return value
    return parsed if _fits(parsed, allowed) else value
