"""From a type hint to its JSON Schema, and to reading and writing values of that type."""

import dataclasses
import sys
import typing
from collections.abc import Iterator
from pathlib import PurePath
from typing import Annotated, Any, Protocol, get_args, get_origin

import msgspec
from msgspec import Meta, Raw

from mcpyard.core.validation import SchemaCheck

Schema = dict[str, Any]

_DEFS = "#/$defs/"
_BOUNDS = ("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length")
_SCHEMA_MAPS = frozenset({"properties", "patternProperties", "$defs"})
_DATA_KEYWORDS = frozenset({"const", "default", "enum", "examples"})


class Codec(Protocol):
    def schema(self, *, output: bool = False) -> Schema: ...

    def load(self, raw: Raw | bytes, *, strict: bool = True) -> Any:
        """Raises ValueError. Unless strict, text may stand for a number or a boolean."""

    def check_output(self, raw: bytes) -> None:
        """Raises ValueError if what was written is not of this type."""


def codec_for(hint: Any) -> Codec:
    """pydantic is used only where the author's own types bring it in."""
    if "pydantic" in sys.modules and any(map(_is_pydantic, _parts(hint, set()))):
        return _PydanticCodec(hint)
    return _MsgspecCodec(hint)


def _parts(hint: Any, seen: set[int]) -> Iterator[Any]:
    if id(hint) in seen:
        return
    seen.add(id(hint))
    yield hint
    inner = list(get_args(hint))
    if isinstance(hint, type) and (dataclasses.is_dataclass(hint) or hasattr(hint, "__total__")):
        inner += typing.get_type_hints(hint, include_extras=True).values()
    for part in inner:
        yield from _parts(part, seen)


def _is_pydantic(part: Any) -> bool:
    kind = part if isinstance(part, type) else type(part)
    return any(base.__module__.startswith("pydantic") for base in kind.__mro__)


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
    raise NotImplementedError


def _with_msgspec_notes(hint: Any) -> Any:
    """`Annotated` may hold a description as text, or the constraints of annotated-types."""
    if get_origin(hint) is not Annotated:
        return hint
    base, *notes = get_args(hint)
    for note in notes:
        if isinstance(note, str):
            base = Annotated[base, Meta(description=note)]
        elif isinstance(note, Meta):
            base = Annotated[base, note]
        elif bounds := {b: v for b in _BOUNDS if (v := getattr(note, b, None)) is not None}:
            base = Annotated[base, Meta(**bounds)]
    return base


class _MsgspecCodec:
    def __init__(self, hint: Any) -> None:
        self._hint = _with_msgspec_notes(hint)
        self._decode = msgspec.json.Decoder(self._hint, dec_hook=_decode_other).decode

    def schema(self, *, output: bool = False) -> Schema:
        return inline_references(msgspec.json.schema(self._hint, schema_hook=_other_schema))

    def load(self, raw: Raw | bytes, *, strict: bool = True) -> Any:
        if strict:
            return self._decode(raw)
        return msgspec.json.decode(raw, type=self._hint, strict=False, dec_hook=_decode_other)

    def check_output(self, raw: bytes) -> None:
        self._decode(raw)


class _PydanticCodec:
    def __init__(self, hint: Any) -> None:
        from pydantic import TypeAdapter

        self._adapter: TypeAdapter[Any] = TypeAdapter(hint)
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
                expanded[keyword] = value if keyword in _DATA_KEYWORDS else expand(value, inside)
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


def object_schema(properties: dict[str, Schema], required: list[str]) -> Schema:
    """References point at the root, so the properties' definitions are gathered there."""
    definitions: Schema = {}
    for schema in properties.values():
        definitions |= schema.pop("$defs", {})
    combined = {
        "type": "object",
        "properties": properties,
        "required": required,
        "$defs": definitions,
    }
    return {key: value for key, value in combined.items() if value or key == "properties"}
