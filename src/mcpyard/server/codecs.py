"""From a type hint to its JSON Schema, and to reading and writing values of that type."""

import typing
from collections.abc import Iterable
from datetime import datetime
from pathlib import PurePath
from types import UnionType
from typing import Annotated, Any, Protocol, Union, get_args, get_origin

import msgspec
from msgspec import Meta, Raw

from mcpyard.core.validation import SchemaCheck
from mcpyard.wire.headers import DATA_KEYWORDS

Schema = dict[str, Any]

_DEFS = "#/$defs/"
_PYDANTIC_PACKAGES = ("pydantic", "annotated_types")
_CLASSES_WITH_FIELDS = ("__dataclass_fields__", "__total__", "__struct_fields__", "_fields")
# msgspec leaves the format out, since it takes a time with no zone too. A model needs it.
_DATETIME = Annotated[datetime, Meta(extra_json_schema={"format": "date-time"})]
_SCHEMA_MAPS = frozenset({"properties", "patternProperties", "$defs"})


class Codec(Protocol):
    def schema(self, *, output: bool = False) -> Schema: ...

    def load(self, raw: Raw | bytes, *, strict: bool = True) -> Any:
        """Raises ValueError. Unless strict, text may stand for a number or a boolean."""

    def check_output(self, raw: bytes) -> None:
        """Raises ValueError if what was written is not of this type."""


def codec_for(hint: Any) -> Codec:
    """Raises TypeError. pydantic is used only where the author's own types bring it in."""
    if hint in (datetime, datetime | None):
        hint = _DATETIME if hint is datetime else _DATETIME | None
    parts = _parts(hint, [])
    if any(map(_is_pydantic, parts)):
        if any(isinstance(part, Meta) for part in parts):  # Each would ignore the other's rules.
            raise TypeError("One type cannot mix msgspec.Meta with pydantic or annotated-types.")
        return _PydanticCodec(hint)
    try:
        return _MsgspecCodec(hint)
    except TypeError:
        base, *notes = get_args(hint) if get_origin(hint) is Annotated else (hint,)
        if get_origin(base) not in (Union, UnionType):
            raise
    choices = [c if c is type(None) or not notes else Annotated[c, *notes] for c in get_args(base)]
    return _UnionCodec([_MsgspecCodec(choice) for choice in choices])


def _parts(hint: Any, found: list[Any]) -> list[Any]:
    """The hint, and every type and note inside it."""
    if any(hint is known for known in found):
        return found
    found.append(hint)
    inner = list(get_args(hint))
    if type(hint).__name__ == "TypeAliasType":
        inner.append(hint.__value__)
    elif isinstance(hint, typing.NewType):
        inner.append(hint.__supertype__)
    elif isinstance(hint, type) and any(hasattr(hint, mark) for mark in _CLASSES_WITH_FIELDS):
        inner += typing.get_type_hints(hint, include_extras=True).values()
    for part in inner:
        _parts(part, found)
    return found


def _is_pydantic(part: Any) -> bool:
    kind = part if isinstance(part, type) else type(part)
    return hasattr(kind, "__pydantic_validator__") or any(
        base.__module__.startswith(_PYDANTIC_PACKAGES) for base in kind.__mro__
    )


def _encode_other(value: Any) -> Any:
    if isinstance(value, PurePath):
        return str(value)
    if _is_pydantic(value):
        import pydantic_core

        return pydantic_core.to_jsonable_python(value, by_alias=True)
    raise TypeError(f"{type(value).__name__} cannot be written as JSON")


dump = msgspec.json.Encoder(enc_hook=_encode_other).encode


def _decode_other(kind: type, value: Any) -> Any:
    if issubclass(kind, PurePath) and isinstance(value, str):
        return kind(value)
    raise ValueError(f"Expected `str`, got `{type(value).__name__}`")


def _other_schema(kind: type) -> Schema:
    if issubclass(kind, PurePath):
        return {"type": "string"}
    raise TypeError(f"Describe {kind.__name__} by a dataclass, a TypedDict or a model.")


class _MsgspecCodec:
    def __init__(self, hint: Any) -> None:
        self._hint = hint
        self._decode = msgspec.json.Decoder(hint, dec_hook=_decode_other).decode

    def schema(self, *, output: bool = False) -> Schema:
        return inline_references(msgspec.json.schema(self._hint, schema_hook=_other_schema))

    def load(self, raw: Raw | bytes, *, strict: bool = True) -> Any:
        if strict:
            return self._decode(raw)
        return msgspec.json.decode(raw, type=self._hint, strict=False, dec_hook=_decode_other)

    def check_output(self, raw: bytes) -> None:
        self._decode(raw)


class _UnionCodec:
    """For the unions that msgspec refuses, such as one of two dataclasses: the first fit wins."""

    def __init__(self, choices: list[Codec]) -> None:
        self._choices = choices

    def schema(self, *, output: bool = False) -> Schema:
        schemas = [choice.schema(output=output) for choice in self._choices]
        return {"anyOf": schemas, **_lift_definitions(schemas)}

    def load(self, raw: Raw | bytes, *, strict: bool = True) -> Any:
        faults = []
        for choice in self._choices:
            try:
                return choice.load(raw, strict=strict)
            except ValueError as error:
                faults.append(str(error))
        raise ValueError(", or ".join(faults))

    def check_output(self, raw: bytes) -> None:
        self.load(raw)


class _PydanticCodec:
    def __init__(self, hint: Any) -> None:
        try:
            from pydantic import PydanticUserError, TypeAdapter
        except ImportError:
            raise TypeError("Install pydantic, or state constraints with msgspec.Meta.") from None
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(hint)
        except PydanticUserError as error:
            raise TypeError(error.message) from None
        self._output_check: SchemaCheck | None = None

    def schema(self, *, output: bool = False) -> Schema:
        return inline_references(
            self._adapter.json_schema(mode="serialization" if output else "validation")
        )

    def load(self, raw: Raw | bytes, *, strict: bool = True) -> Any:
        from pydantic import ValidationError

        try:
            return self._adapter.validate_json(bytes(raw), strict=True if strict else None)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))} {e['msg']}".strip() for e in error.errors())
            raise ValueError("; ".join(faults)) from None

    def check_output(self, raw: bytes) -> None:
        # Aliases and computed fields mean that a model may not read what it writes.
        self._output_check = self._output_check or SchemaCheck(self.schema(output=True))
        if problems := self._output_check.problems(msgspec.json.decode(raw)):
            raise ValueError(" ".join(problems))


def inline_references(schema: Schema) -> Schema:
    """Several model providers refuse `$ref`, so only a type that contains itself keeps one."""
    definitions = schema.get("$defs", {})
    recursive: list[str] = []

    def expand(node: Any, inside: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [expand(item, inside) for item in node]
        if not isinstance(node, dict):
            return node
        expanded: Schema = {}
        for keyword, value in node.items():
            if keyword in _SCHEMA_MAPS:
                expanded[keyword] = {name: expand(item, inside) for name, item in value.items()}
            elif keyword != "discriminator":  # It maps to references that are about to go.
                expanded[keyword] = value if keyword in DATA_KEYWORDS else expand(value, inside)
        name = str(node.get("$ref", "")).removeprefix(_DEFS)
        if name in inside and name not in recursive:
            recursive.append(name)
        if name not in definitions or name in inside:
            return _typed_enum(expanded)
        del expanded["$ref"]
        return expand(definitions[name], (*inside, name)) | expanded

    inlined: Schema = expand({k: v for k, v in schema.items() if k != "$defs"}, ())
    if recursive:
        inlined["$defs"] = {name: expand(definitions[name], (name,)) for name in recursive}
    return inlined


def _typed_enum(schema: Schema) -> Schema:
    kinds = {type(option) for option in schema.get("enum", ())}
    if "type" in schema or kinds not in ({str}, {int}):
        return schema
    return {"type": "string" if str in kinds else "integer", **schema}


def _lift_definitions(schemas: Iterable[Schema]) -> Schema:
    """References point at the root, so the definitions of its parts are gathered there."""
    definitions: Schema = {}
    for schema in schemas:
        for name, definition in schema.pop("$defs", {}).items():
            if definitions.setdefault(name, definition) != definition:
                raise TypeError(f"Two recursive types are both named {name}. Rename one.")
    return {"$defs": definitions} if definitions else {}


def object_schema(properties: dict[str, Schema], required: list[str]) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        **({"required": required} if required else {}),
        **_lift_definitions(properties.values()),
    }
