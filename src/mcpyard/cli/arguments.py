"""Arguments as people type them. In `name=value`, the schema decides what the text means."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import click
import msgspec

_BOOLEANS = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}
_BARE_ADDRESS = re.compile(r"([\w.-]+:\d+(/\S*)?|[\w-]+(\.[\w-]+)+/(\S*/)?(mcp|sse)/?)")

header_option = click.option(
    "-H", "--header", "headers", multiple=True, metavar="'NAME: VALUE'", help="For a URL."
)


def refuse_a_bare_address(target: str) -> None:
    """Without its scheme it would be taken for a command."""
    if _BARE_ADDRESS.fullmatch(target) and not os.path.exists(target):
        raise click.UsageError(f"Write the address with http:// or https:// before {target}.")


def parse_arguments(words: Sequence[str], schema: dict[str, Any]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    named = set()
    for word in words:
        if word.lstrip().startswith("{"):
            arguments |= _json(word, dict[str, Any])
            continue
        name, equals, text = word.partition("=")
        if not equals or not name:
            raise click.UsageError(f"Write {word!r} as NAME=VALUE, NAME:=JSON or one JSON object.")
        key = name.removesuffix(":")
        if key in named:
            raise click.UsageError(f"{key} is given twice. For a list, write {key}=ONE,TWO.")
        named.add(key)
        if name.endswith(":"):
            arguments[key] = _json(text, Any)
        else:
            arguments[name] = from_text(text, schema.get("properties", {}).get(name, {}))
    return arguments


def _json(text: str, kind: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError) as error:
        raise click.UsageError(f"{text[:80]!r} is not valid here: {error}.") from None


def _choices(schema: Any) -> Iterator[dict[str, Any]]:
    """The schema, and each alternative within it."""
    if isinstance(schema, dict):
        yield schema
        for choice in schema.get("anyOf") or schema.get("oneOf") or []:
            yield from _choices(choice)


def _kinds(schema: dict[str, Any]) -> set[str]:
    stated = schema.get("type", "object" if "$ref" in schema else [])
    kinds = set(stated) if isinstance(stated, list) else {stated}
    if "const" in schema or "enum" in schema:
        options = schema.get("enum", [schema.get("const")])
        kinds |= {"string" if isinstance(option, str) else "number" for option in options}
    return kinds


def from_text(text: str, schema: Any) -> Any:
    """Text stays text wherever the schema allows that, so `007` and `true` survive as strings."""
    kinds = {kind for choice in _choices(schema) for kind in _kinds(choice)}
    if not kinds or "string" in kinds:
        return text
    if "boolean" in kinds and text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if "array" in kinds and not text.lstrip().startswith("["):
        items = filter(None, map(str.strip, text.split(",")))
        each = next((choice["items"] for choice in _choices(schema) if "items" in choice), None)
        return [from_text(item, each) for item in items]
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(text)
    return text
