"""What a tool's schema says of an argument that a call leaves out."""

from typing import Any

from msgspec import Struct

from mcpyard.core.references import Targets, targets_in

_MAX_DEPTH = 32
_Part = tuple[Any, bool]  # A schema, and whether it applies in every case, not just in some.


class Declared(Struct):
    """One step of a condition's path, as the schema declares it."""

    defaults: list[Any]  # Without null, which leaves it to the server's code to pick a value.
    always_has_default: bool
    is_list: bool
    members: dict[str, "Declared"]  # Only those on the path.


def declared_along(schema: dict[str, Any], path: str) -> Declared:
    """The arguments as a whole, with the members that lead to `path`."""
    return _declared([(schema, True)], path, targets_in(schema), 0)


def _declared(schemas: list[_Part], path: str, targets: Targets, depth: int) -> Declared:
    defaults, settled = [], []
    for schema, is_sure in schemas:
        parts = _parts([(schema, True)], targets)
        own = [part["default"] for part, _ in parts if part.get("default") is not None]
        defaults += own
        settled.append((bool(own), is_sure))
    always = all(has for has, _ in settled) or (True, True) in settled
    is_list = any("items" in part or "prefixItems" in part for part, _ in _parts(schemas, targets))

    members = {}
    holders = _parts(schemas, targets, through_lists=True)
    head, _, rest = path.partition(".")
    for name, below in {head: rest, path: ""}.items() if path and depth < _MAX_DEPTH else ():
        found = [(m, sure) for part, sure in holders if (m := _member(part, name)) is not None]
        if found:
            members[name] = _declared(found, below, targets, depth + 1)
        elif below:  # It may be one entry of a map, whose values have fields with defaults.
            values = [(v, False) for part, _ in holders for v in _map_values(part)]
            if values:
                entry = _declared(values, below, targets, depth + 1)
                members[name] = Declared([None], True, entry.is_list, entry.members)
    return Declared(defaults, always, is_list, members)


def _member(schema: dict[str, Any], name: str) -> Any:
    properties = schema.get("properties")
    return properties.get(name) if isinstance(properties, dict) else None


def _map_values(schema: dict[str, Any]) -> list[Any]:
    values = [schema.get("additionalProperties"), *_each(schema.get("patternProperties"))]
    return [value for value in values if isinstance(value, dict)]


def _each(schemas: Any) -> list[Any]:
    if isinstance(schemas, dict):
        return list(schemas.values())
    return schemas if isinstance(schemas, list) else []


def _parts(schemas: list[_Part], targets: Targets, *, through_lists: bool = False) -> list[_Part]:
    """These schemas, and all that they are composed of."""
    pending, found = list(schemas), {}
    while pending:
        schema, is_sure = pending.pop()
        if not isinstance(schema, dict) or (id(schema), is_sure) in found:
            continue
        found[id(schema), is_sure] = schema, is_sure
        always = [*targets.get(id(schema), ()), *_each(schema.get("allOf"))]
        sometimes = [schema.get("then"), schema.get("else")]
        for key in ("anyOf", "oneOf", "dependentSchemas", "dependencies"):
            sometimes += _each(schema.get(key))
        if through_lists:
            items = schema.get("items")
            sometimes += _each(schema.get("prefixItems"))
            sometimes += items if isinstance(items, list) else [items]
        pending += [(part, is_sure) for part in always] + [(part, False) for part in sometimes]
    return list(found.values())
