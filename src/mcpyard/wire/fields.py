"""JSON objects decoded one level deep, so that values nobody reads stay bytes."""

from functools import lru_cache
from typing import Any, TypeVar, overload

import msgspec
from msgspec import Raw

from mcpyard.wire.errors import INVALID_PARAMS, MCPError

T = TypeVar("T")

Fields = dict[str, Any]
"""A JSON object. Each value is either `Raw` or something encodable; read it with `field`."""

RawFields = dict[str, Raw]

encode = msgspec.json.Encoder().encode
encode_sorted = msgspec.json.Encoder(order="sorted").encode
_decode_any = msgspec.json.Decoder().decode


@lru_cache(maxsize=256)
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind | None)


def as_raw(value: Any) -> Raw:
    return value if type(value) is Raw else Raw(encode(value))


def plain(value: Any) -> Any:
    """The value as dicts, lists and scalars, with nothing left undecoded."""
    try:
        return _decode_any(as_raw(value))
    except msgspec.DecodeError as error:
        raise MCPError(f"Unusable JSON value: {error}", INVALID_PARAMS) from None


@overload
def field(fields: Fields, key: str, kind: type[T]) -> T | None: ...
@overload
def field(fields: Fields, key: str, kind: type[T], default: T) -> T: ...
def field(fields: Fields, key: str, kind: Any, default: Any = None) -> Any:
    """Decode one value. Null counts as absent."""
    value = fields.get(key)
    if value is None:
        return default
    if type(value) is kind:
        return value
    try:
        value = _decoder(kind).decode(value if type(value) is Raw else encode(value))
    except msgspec.DecodeError as error:
        reason = str(error).replace(" | null", "", 1)
        raise MCPError(f"Invalid `{key}`: {reason}", INVALID_PARAMS) from None
    return default if value is None else value


def required(fields: Fields, key: str, kind: type[T]) -> T:
    value = field(fields, key, kind)
    if value is None:
        raise MCPError(f"Missing required field `{key}`.", INVALID_PARAMS)
    return value


def present(**values: Any) -> Fields:
    """The keyword arguments that are not None."""
    return {key: value for key, value in values.items() if value is not None}
