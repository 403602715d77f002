"""How much work a validator may be in for.

References can make it visit one value by exponentially many ways, and native code cannot be
interrupted. So those ways are counted first, in time linear in the value's size.
"""

from typing import Any

from mcpyard.core.references import Targets

_IN_PLACE = ("not", "if", "then", "else")
_ALTERNATIVES = ("anyOf", "oneOf", "allOf")
_FOR_MEMBERS = ("additionalProperties", "unevaluatedProperties")
_FOR_ITEMS = ("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains")
_DEPENDENT = ("dependentSchemas", "dependencies")
_SMALL_SCHEMA = 5000


def may_explode(schema: dict[str, Any], targets: Targets) -> bool:
    """False if the schema, with its references written out, is finite and small."""
    pending: list[Any] = [schema]
    for _ in range(_SMALL_SCHEMA):
        if not pending:
            return False
        node = pending.pop()
        if isinstance(node, dict):
            pending += targets.get(id(node), ())
            node = [value for key, value in node.items() if key not in ("$defs", "definitions")]
        pending += [child for child in node if isinstance(child, dict | list)]
    return True


def _schemas(node: dict[str, Any], keys: tuple[str, ...]) -> list[Any]:
    found = (node[key] for key in keys if key in node)
    return [s for value in found for s in (value if isinstance(value, list) else [value])]


def _named(node: dict[str, Any], key: str) -> dict[str, Any]:
    return node[key] if isinstance(node.get(key), dict) else {}


def effort(root: dict[str, Any], targets: Targets, instance: Any) -> tuple[int, int]:
    """The visits that a validator makes at worst, and how many of those are distinct."""
    counted: dict[tuple[int, int], int] = {}

    def visits(node: Any, value: Any) -> int:
        if not isinstance(node, dict):
            return 1
        key = id(node), id(value)
        if key in counted:
            return counted[key]
        counted[key] = total = 1  # A circle of references ends here, as it does in the validator.
        in_place = targets.get(id(node), []) + _schemas(node, _IN_PLACE + _ALTERNATIVES)
        for part in in_place + [s for key in _DEPENDENT for s in _named(node, key).values()]:
            total += visits(part, value)
        if isinstance(value, dict):
            own = _named(node, "properties")
            patterned = list(_named(node, "patternProperties").values())
            any_member = _schemas(node, _FOR_MEMBERS) + patterned
            for name, member in value.items():
                for part in [own[name], *patterned] if name in own else any_member:
                    total += visits(part, member)
                if "propertyNames" in node:
                    total += visits(node["propertyNames"], name)
        elif isinstance(value, list):
            for part in _schemas(node, _FOR_ITEMS):
                for item in value:
                    total += visits(part, item)
        counted[key] = total
        return total

    return visits(root, instance), len(counted)
