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
_FEW_SCHEMAS = 64


def may_explode(schema: dict[str, Any], targets: Targets) -> bool:
    """False if the work is sure to be in proportion to the size of any value."""
    return not (_is_small(schema, targets) or _never_forks(schema, targets))


def _is_small(schema: dict[str, Any], targets: Targets) -> bool:
    """With its references written out."""
    pending: list[Any] = [schema]
    for _ in range(_SMALL_SCHEMA):
        if not pending:
            return True
        node = pending.pop()
        if isinstance(node, dict):
            pending += targets.get(id(node), ())
            node = [value for key, value in node.items() if key not in ("$defs", "definitions")]
        pending += [child for child in node if isinstance(child, dict | list)]
    return False


def _never_forks(root: dict[str, Any], targets: Targets) -> bool:
    """Whether at most one schema applies to each member or item, as with "any JSON value"."""
    pending, seen = [root], {id(root)}
    while pending:
        applied = [pending.pop()]  # All that apply to one value.
        for node in applied:
            applied += [part for part in _in_place(node, targets) if isinstance(part, dict)]
            if len(applied) > _FEW_SCHEMAS:
                return False
        for_items = [part for node in applied for part in _schemas(node, _FOR_ITEMS)]
        # Each list has the schemas of which a member meets just one.
        for_members = [
            [*_named(node, "properties").values(), *_schemas(node, _FOR_MEMBERS[:1])]
            for node in applied
        ]
        for node in applied:
            others = _schemas(node, (*_FOR_MEMBERS[1:], "propertyNames"))
            for_members += [[p] for p in (*_named(node, "patternProperties").values(), *others)]
        for groups in ([[part] for part in for_items], for_members):
            deep = [group for group in groups if any(_goes_on(part, targets) for part in group)]
            if len(deep) > 1:
                return False
            for part in deep[0] if deep else ():
                if isinstance(part, dict) and id(part) not in seen:
                    seen.add(id(part))
                    pending.append(part)
    return True


def _goes_on(node: Any, targets: Targets) -> bool:
    """False for a schema that refers to no other, such as `{"type": "string"}`."""
    return isinstance(node, dict) and (
        id(node) in targets or any(isinstance(value, dict | list) for value in node.values())
    )


def _in_place(node: dict[str, Any], targets: Targets) -> list[Any]:
    dependent = [part for key in _DEPENDENT for part in _named(node, key).values()]
    return targets.get(id(node), []) + _schemas(node, _IN_PLACE + _ALTERNATIVES) + dependent


def _schemas(node: dict[str, Any], keys: tuple[str, ...]) -> list[Any]:
    found = (node[key] for key in keys if key in node)
    return [s for value in found for s in (value if isinstance(value, list) else [value])]


def _named(node: dict[str, Any], key: str) -> dict[str, Any]:
    return node[key] if isinstance(node.get(key), dict) else {}


def effort(root: dict[str, Any], targets: Targets, instance: Any) -> tuple[int, int]:
    """The visits that a validator makes at worst, and how many would be in proportion."""
    counted: dict[tuple[int, int], int] = {}

    def visits(node: Any, value: Any) -> int:
        if not isinstance(node, dict):
            return 1
        key = id(node), id(value) if isinstance(value, dict | list) else 0
        if key in counted:
            return counted[key]
        counted[key] = total = 1  # A circle of references ends here, as it does in the validator.
        for part in _in_place(node, targets):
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

    total = visits(root, instance)
    # All scalars are counted as one value above, since no schema leads further from one.
    for_a_scalar = min(sum(value == 0 for _, value in counted), _FEW_SCHEMAS)
    return total, len(counted) + for_a_scalar * _scalars_in(instance)


def _scalars_in(value: Any) -> int:
    if isinstance(value, dict):
        return len(value) + _scalars_in(list(value.values()))
    return sum(map(_scalars_in, value)) if isinstance(value, list) else 1
