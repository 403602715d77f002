"""Checking a value against a JSON Schema, with errors that a model can act on."""

import math
from itertools import islice
from typing import TYPE_CHECKING, Any

import msgspec

from mcpyard.core.effort import effort, may_explode
from mcpyard.core.references import targets_in

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError

_MAX_PROBLEMS = 10
_SHOWN_CHARACTERS = 80
_FAIR_REPEATS = 4
_MAX_TO_CHECK = 2_000_000
_MAX_TO_EXPLAIN = 3000
_MASK = "the value"


def _refuse_to_fetch(uri: str) -> Any:
    raise ValueError(f"schemas are never fetched: {uri}")


class SchemaCheck:
    def __init__(self, schema: dict[str, Any]) -> None:
        """Raises ValueError if the schema is invalid, or refers to one elsewhere."""
        import jsonschema_rs  # Most servers never need it, and it would slow their start.

        self._schema = schema
        try:
            self._validator = jsonschema_rs.validator_for(
                schema, retriever=_refuse_to_fetch, validate_formats=False, mask=_MASK
            )
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise ValueError(str(error).partition("\n")[0]) from None
        self._targets = targets_in(schema)
        self._may_explode = may_explode(schema, self._targets)
        if self._repetition(None) > _MAX_TO_CHECK:
            raise ValueError("its references multiply beyond what can be checked")

    def _repetition(self, value: Any) -> float:
        """Visits beyond those that are in proportion to the value's size."""
        if not self._may_explode:
            return 0
        try:
            visits, distinct = effort(self._schema, self._targets, value)
        except RecursionError:
            return math.inf
        return visits - _FAIR_REPEATS * distinct

    def accepts(self, value: Any) -> bool:
        return self._repetition(value) <= _MAX_TO_CHECK and self._validator.is_valid(value)

    def faulty_paths(self, value: Any) -> set[tuple[str | int, ...]]:
        """Where the value does not fit. Empty, too, if it would cost too much to tell."""
        if self._repetition(value) > _MAX_TO_EXPLAIN:
            return set()
        return {tuple(error.instance_path) for error in self._validator.iter_errors(value)}

    def problems(self, value: Any) -> list[str]:
        """One sentence for each fault: the field, what was expected, and what came."""
        repetition = self._repetition(value)
        if repetition > _MAX_TO_CHECK:
            return ["The input is nested too deeply to be checked against this schema."]
        if self._validator.is_valid(value):
            return []
        if repetition > _MAX_TO_EXPLAIN:
            return ["The input does not fit the schema, and is nested too deeply to say where."]
        errors = islice(self._validator.iter_errors(value), _MAX_PROBLEMS)
        return [problem for error in errors for problem in self._explain(error)]

    def _explain(self, error: "ValidationError") -> list[str]:
        path = list(error.instance_path)
        keyword = error.kind.name
        rule = _follow(self._schema, list(error.schema_path[:-1]))
        detail = error.kind.as_dict()
        if keyword == "required" and "property" in detail:
            name = detail["property"]
            wanted = describe(_follow(rule, ["properties", name]))
            return [f"`{_dotted([*path, name])}` is missing: expected {wanted}."]
        if error.schema_path[-1:] == ["additionalProperties"] and isinstance(error.instance, dict):
            known = list(_follow(rule, ["properties"]))
            hint = f"the known ones are {', '.join(known)}" if known else "none is expected"
            unknown = detail.get("unexpected") or [k for k in error.instance if k not in known]
            return [
                f"`{_dotted([*path, name])}` is not a known field: {hint}."
                for name in unknown[:_MAX_PROBLEMS]
            ]
        if keyword in ("anyOf", "oneOf"):
            # Where one alternative has the right type, its own faults are the useful ones.
            branches = [b for b in detail.get("context", []) if not _wrong_type(b, path)]
            if len(branches) == 1 and branches[0]:
                return [problem for inner in branches[0] for problem in self._explain(inner)]
        subject = f"`{_dotted(path)}`" if path else "The input"
        if rule and keyword in ("type", "enum", "const", "anyOf", "oneOf"):
            return [f"{subject}: expected {describe(rule)}, got {shown(error.instance)}."]
        return [f"{subject}: {error.message}; got {shown(error.instance)}."]


def _wrong_type(errors: list["ValidationError"], path: list[str | int]) -> bool:
    return any(e.kind.name == "type" and e.instance_path == path for e in errors)


def _follow(node: Any, path: list[Any]) -> dict[str, Any]:
    try:
        for step in path:
            node = node[step]
    except (LookupError, TypeError):
        return {}
    return node if isinstance(node, dict) else {}


def _dotted(path: list[Any]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return "".join(steps).removeprefix(".")[: 2 * _SHOWN_CHARACTERS]


def shown(value: Any) -> str:
    text = msgspec.json.Encoder(decimal_format="number").encode(value).decode()
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "…"


def describe(schema: Any) -> str:
    """What a schema asks for, in a few words."""
    if not isinstance(schema, dict):
        return "any value"
    if "const" in schema:
        return shown(schema["const"])
    if isinstance(options := schema.get("enum"), list):
        return "one of " + ", ".join(map(shown, options[:30]))
    if isinstance(alternatives := schema.get("anyOf") or schema.get("oneOf"), list):
        return " or ".join(dict.fromkeys(map(describe, alternatives)))
    kind = schema.get("type", "object" if "$ref" in schema else "any value")
    if kind == "array" and schema.get("items"):
        return f"array of {describe(schema['items'])}"
    return " or ".join(map(str, kind)) if isinstance(kind, list) else str(kind)
