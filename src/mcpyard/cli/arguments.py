"""Arguments as people type them: `name=value`, with the schema deciding what the text means."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import click
import msgspec

_BOOLEANS = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}


def parse_arguments(words: Sequence[str], schema: dict[str, Any]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for word in words:
        if word.lstrip().startswith("{"):
            arguments |= _json(word, dict[str, Any])
            continue
        name, equals, text = word.partition("=")
        if not equals or not name:
            raise click.UsageError(f"Write {word!r} as NAME=VALUE, NAME:=JSON or one JSON object.")
        if name.endswith(":"):
            arguments[name[:-1]] = _json(text, Any)
        else:
            arguments[name] = from_text(text, schema.get("properties", {}).get(name, {}))
    return arguments


def _json(text: str, kind: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError) as error:
        raise click.UsageError(f"{text[:80]!r} is not valid here: {error}.") from None


def _kinds(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    stated = schema.get("type", "object" if "$ref" in schema else [])
    kinds = set(stated) if isinstance(stated, list) else {stated}
    if "const" in schema or "enum" in schema:
        options = schema.get("enum", [schema.get("const")])
        kinds |= {"string" if isinstance(option, str) else "number" for option in options}
    return kinds.union(*map(_kinds, schema.get("anyOf") or schema.get("oneOf") or []))


def from_text(text: str, schema: Any) -> Any:
    """Text stays text wherever the schema allows that, so `007` and `true` survive as strings."""
    kinds = _kinds(schema)
    if not kinds or "string" in kinds:
        return text
    if "boolean" in kinds and text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if "array" in kinds and not text.lstrip().startswith("["):
        items = filter(None, map(str.strip, text.split(",")))
        return [from_text(item, schema.get("items")) for item in items]
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(text)
    return text
