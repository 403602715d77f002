"""Repairing definitions, and rewriting schemas for model providers that refuse valid ones.

Most clients drop a whole list for one entry that they cannot read. A rewrite only ever loosens a
schema, and calls are still checked against the original.
"""

from functools import lru_cache
from typing import Any

import msgspec

from mcpyard.core.validation import SchemaCheck, follow
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import Fields, encode, field, plain
from mcpyard.wire.methods import PROMPTS, TOOLS, ListKind
from mcpyard.wire.types import Icon, PromptArgument, ToolAnnotations

Schema = dict[str, Any]

_OPTIONAL: dict[str, Any] = {
    "title": str,
    "description": str,
    "mimeType": str,
    "size": int,
    "icons": list[Icon],
    "_meta": dict[str, msgspec.Raw],
    "annotations": dict[str, msgspec.Raw],
}
_OF_KIND: dict[ListKind, dict[str, Any]] = {
    TOOLS: _OPTIONAL | {"annotations": ToolAnnotations, "execution": dict[str, msgspec.Raw]},
    PROMPTS: _OPTIONAL | {"arguments": list[PromptArgument]},
}
_CONSTRAINTS = frozenset({"type", "$ref", "anyOf", "oneOf", "allOf", "enum", "const", "items"})

_MAX_NODES = 2000  # References can double a schema's size at each level.
_MAX_DEPTH = 40
_REFERENCING = frozenset({"$schema", "$id", "$anchor", "$comment", "$defs", "definitions", "$ref"})
_OUTLINE = ["type", "description"]  # What is left of a reference that is not written out.
_CONDITIONAL = ("not", "if", "then", "else")
_ONE_SCHEMA = ("items", "additionalProperties", "contains", "propertyNames", *_CONDITIONAL)
_MANY_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems")
_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas")
_NOT_AT_THE_ROOT = ("anyOf", "oneOf", "allOf", "enum", "const", *_CONDITIONAL)
_OPENAPI = frozenset(
    """
    type title description nullable enum format default properties required items anyOf
    minimum maximum minLength maxLength minItems maxItems pattern
    """.split()  # noqa: SIM905
)
_KINDS = ("string", "number", "integer", "boolean", "array", "object")
_ANY_ITEM: Schema = {
    "anyOf": [{"type": kind} for kind in ("string", "number", "boolean", "object")]
}


def repair(kind: ListKind, item: Fields) -> list[str]:
    """Repair the item in place, and say what was wrong. Raises MCPError if that is impossible."""
    faults = []
    shapes = _OF_KIND.get(kind, _OPTIONAL)
    for key in sorted(item.keys() & shapes.keys()):
        try:
            value = field(item, key, shapes[key])
        except MCPError:
            value = None
            faults.append(f"its `{key}` is malformed, and is left out")
        if value is None:
            del item[key]
        else:
            _drop_nulls(item, key)
    if kind is TOOLS:
        faults += _repair_input(item) + _repair_output(item)
    elif kind is not PROMPTS and not isinstance(plain(item.get("name")), str):
        item["name"] = item[kind.identifier]
        faults.append("it has no `name`, so its URI serves as one")
    return faults


def _drop_nulls(item: Fields, key: str) -> None:
    """Null means absent to whoever wrote it, but not to a strict reader."""
    if key in ("annotations", "arguments", "icons") and b"null" in bytes(item[key]):
        value = plain(item[key])
        members = value if isinstance(value, list) else [value]
        cleaned = [{k: v for k, v in member.items() if v is not None} for member in members]
        item[key] = cleaned if isinstance(value, list) else cleaned[0]


def _repair_input(tool: Fields) -> list[str]:
    schema = plain(tool.get("inputSchema"))
    if schema is None or schema is True:
        tool["inputSchema"] = {"type": "object"}
        return ["it has no `inputSchema`, so it is given one that allows any arguments"]
    if not isinstance(schema, dict) or (schema.get("type") and "object" not in _types_of(schema)):
        raise MCPError("its `inputSchema` does not describe an object")
    faults = _repair_object(schema, "inputSchema")
    if faults:
        tool["inputSchema"] = schema
    return faults


def _repair_output(tool: Fields) -> list[str]:
    if "outputSchema" not in tool:
        return []
    schema = plain(tool["outputSchema"])
    if not isinstance(schema, dict) or not (schema.keys() & {"properties", *_CONSTRAINTS}):
        del tool["outputSchema"]
        return [] if schema is None else ["its `outputSchema` says nothing, and is left out"]
    is_object = schema.get("type") == "object" or ("type" not in schema and "properties" in schema)
    faults = _repair_object(schema, "outputSchema") if is_object else []
    if fault := _schema_fault(encode(schema)):
        del tool["outputSchema"]
        return [f"its `outputSchema` is invalid, and is left out ({fault})"]
    if faults:
        tool["outputSchema"] = schema
    return faults


@lru_cache(maxsize=4096)
def _schema_fault(schema: bytes) -> str | None:
    try:
        SchemaCheck(msgspec.json.decode(schema))
    except ValueError as fault:
        return str(fault)
    return None


def _repair_object(schema: Fields, name: str) -> list[str]:
    faults = []
    if schema.get("type") != "object":
        schema["type"] = "object"
        faults.append(f'its `{name}` is given `"type": "object"`')
    required = schema.get("required", [])
    if not (isinstance(required, list) and all(isinstance(key, str) for key in required)):
        del schema["required"]
        faults.append(f"`required` in its `{name}` is no list of names, and is left out")
    properties = schema.get("properties", {})
    if not isinstance(properties, dict):
        del schema["properties"]
        return [*faults, f"`properties` in its `{name}` is no object, and is left out"]
    for key, value in properties.items():
        if not isinstance(value, dict):
            properties[key] = {"not": {}} if value is False else {}
            faults.append(f"the property `{key}` in its `{name}` is rewritten as an object")
    return faults


def rewrite(schema: Schema, profile: str) -> Schema:
    flat = _flatten_root(_Inliner(schema).expand(schema, ("#",), 0))
    return _openapi(flat) if profile == "gemini" else flat


class _Inliner:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._nodes = 0

    def expand(self, node: Any, inside: tuple[str, ...], depth: int) -> Schema:
        self._nodes += 1
        if not isinstance(node, dict) or depth > _MAX_DEPTH:
            return {}
        schema = {key: value for key, value in node.items() if key not in _REFERENCING}
        if isinstance(schema.get("items"), list):  # How older drafts spell a tuple.
            schema["prefixItems"] = schema.pop("items")
        for key, value in schema.items():
            if key in _ONE_SCHEMA and isinstance(value, dict):
                schema[key] = self.expand(value, inside, depth + 1)
            elif key in _MANY_SCHEMAS and isinstance(value, list):
                schema[key] = [self.expand(part, inside, depth + 1) for part in value]
            elif key in _NAMED_SCHEMAS and isinstance(value, dict):
                schema[key] = {k: self.expand(v, inside, depth + 1) for k, v in value.items()}
        if target := follow(self._root, node.get("$ref")):
            if node["$ref"] in inside or self._nodes > _MAX_NODES:
                outline = {key: target[key] for key in _OUTLINE if key in target}
            else:
                outline = self.expand(target, (*inside, node["$ref"]), depth + 1)
            schema = outline | schema
        items = schema.get("items")
        if "array" in _types_of(schema) and (not items or items is True):
            members = schema.get("prefixItems")
            schema["items"] = {"anyOf": members} if members else _ANY_ITEM
        return schema


def _types_of(schema: Schema) -> list[Any]:
    stated = schema.get("type", [])
    return stated if isinstance(stated, list) else [stated]


def _parts(schema: Schema, key: str) -> list[Any]:
    parts = schema.get(key)
    return parts if isinstance(parts, list) else []


def _required(schema: Schema) -> list[str]:
    return [name for name in _parts(schema, "required") if isinstance(name, str)]


def _properties(schema: Schema) -> dict[str, Schema]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _flatten_root(schema: Schema) -> Schema:
    """One object with the properties of every alternative, requiring what all of them require."""
    flat = {key: value for key, value in schema.items() if key not in _NOT_AT_THE_ROOT}
    own = _properties(schema)
    variants: dict[str, dict[bytes, Schema]] = {}
    required = _required(schema)
    for key in ("allOf", "anyOf", "oneOf"):
        parts = [_flatten_root(part) for part in _parts(schema, key)]
        for part in parts:
            for name, member in part["properties"].items():
                variants.setdefault(name, {})[encode(member)] = member
        demands = [_required(part) for part in parts]
        names = [name for demand in demands for name in demand]
        required += names if key == "allOf" else [n for n in names if all(n in d for d in demands)]
        if key != "allOf" and len(demands) > 1 and all(demands):
            options = "; ".join(dict.fromkeys(" and ".join(demand) for demand in demands))
            flat["description"] = f"{flat.get('description', '')} Give one of: {options}.".strip()
    merged = {
        name: {"anyOf": list(found.values())} if len(found) > 1 else next(iter(found.values()))
        for name, found in variants.items()
    }
    flat["type"] = "object"
    flat["properties"] = own | {k: v for k, v in merged.items() if k not in own}
    if required:
        flat["required"] = list(dict.fromkeys(required))
    return flat


def _openapi(schema: Schema) -> Schema:
    """The subset of OpenAPI 3.0 that Gemini's function declarations take."""
    schema = dict(schema)
    for part in _parts(schema, "allOf"):
        schema = part | schema | {"properties": _properties(part) | _properties(schema)}
    kinds = [kind for kind in _KINDS if kind in _types_of(schema)]
    choices = _parts(schema, "anyOf") or _parts(schema, "oneOf")
    if len(kinds) > 1:
        choices = [schema | {"type": kind, "anyOf": [], "oneOf": []} for kind in kinds]
        kinds = []
    others = [choice for choice in choices if _types_of(choice) != ["null"]]
    nullable = "null" in _types_of(schema) or len(others) < len(choices)
    choices = list(map(_openapi, others))
    if choices:
        about = {key: schema[key] for key in ("title", "description", "default") if key in schema}
        rewritten = (choices[0] if len(choices) == 1 else {"anyOf": choices}) | about
    else:
        rewritten = _openapi_leaf(schema, kinds[0] if kinds else None)
    return rewritten | {"nullable": True} if nullable else rewritten


def _openapi_leaf(schema: Schema, kind: Any) -> Schema:
    rewritten = {key: value for key, value in schema.items() if key in _OPENAPI and key != "anyOf"}
    options = [schema["const"]] if "const" in schema else _parts(schema, "enum")
    options = [option for option in options if option is not None]
    rewritten.pop("enum", None)
    if options and all(isinstance(option, str) for option in options):
        rewritten["enum"], kind = options, "string"
    elif options:
        note = f"One of {encode(options).decode()}."
        rewritten["description"] = f"{rewritten.get('description', '')} {note}".strip()
    rewritten["type"] = kind or ("object" if _properties(schema) else "string")
    if rewritten.get("format") != "date-time":
        rewritten.pop("format", None)
    is_object = rewritten["type"] == "object"
    properties = {name: _openapi(m) for name, m in _properties(schema).items() if is_object}
    items = schema.get("items") if rewritten["type"] == "array" else None
    structure = {
        "properties": properties if is_object else None,
        "required": [name for name in _required(schema) if name in properties] or None,
        "items": _openapi(items) if isinstance(items, dict) else None,
    }
    return {key: value for key, value in (rewritten | structure).items() if value is not None}
