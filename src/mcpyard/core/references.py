"""Following a `$ref` within one schema. One that leads elsewhere is never fetched."""

from typing import Any
from urllib.parse import unquote, urljoin

Targets = dict[int, list[dict[str, Any]]]
"""By the identity of a schema that has references: the schemas that they may lead to."""

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")


def follow(root: dict[str, Any], reference: Any) -> dict[str, Any] | None:
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[int(key)] if isinstance(node, list) else node[key]
    except (LookupError, TypeError, ValueError):
        return None
    return node if isinstance(node, dict) else None


def targets_in(root: dict[str, Any]) -> Targets:
    """Where every reference leads, whether by pointer, anchor or `$id`."""
    id_key = "id" if "draft-04" in str(root.get("$schema")) else "$id"
    named: dict[tuple[str, str], dict[str, Any]] = {("", ""): root}  # By address and anchor.
    dynamic: dict[str, list[dict[str, Any]]] = {}
    references: list[tuple[dict[str, Any], str, str, str]] = []
    pending: list[tuple[Any, str]] = [(root, "")]
    while pending:
        node, base = pending.pop()
        if isinstance(node, dict):
            if isinstance(node.get(id_key), str):
                base, anchor = _resolved(base, node[id_key])
                named.setdefault((base, anchor), node)
            for key in ("$anchor", "$dynamicAnchor"):
                if isinstance(node.get(key), str):
                    named.setdefault((base, node[key]), node)
            name = "" if node.get("$recursiveAnchor") is True else node.get("$dynamicAnchor")
            if isinstance(name, str):
                dynamic.setdefault(name, []).append(node)
            for key in _REFERENCES:
                if isinstance(node.get(key), str):
                    references.append((node, key, *_resolved(base, node[key])))
            node = node.values()
        pending += [(child, base) for child in node if isinstance(child, dict | list)]

    targets: Targets = {}
    for node, key, address, fragment in references:
        resource = named.get((address, ""), root)
        target = named.get((address, fragment)) or follow(resource, f"#{fragment}")
        found = [root if target is None else target]  # One that is not found may be anything.
        if key != "$ref":
            found += [other for other in dynamic.get(fragment, ()) if other is not found[0]]
        targets.setdefault(id(node), []).extend(found)
    return targets


def _resolved(base: str, reference: str) -> tuple[str, str]:
    address, _, fragment = reference.partition("#")
    return urljoin(base, address) if address else base, fragment
