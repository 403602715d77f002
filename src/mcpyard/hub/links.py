"""Respelling the URIs inside a result, so that each leads back to the server that gave it."""

import re
from collections.abc import Callable
from contextlib import suppress

from mcpyard.core.call import Result
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import Fields, RawFields, as_raw, field

Respell = Callable[[str], str]

_RESOURCE_BLOCK = re.compile(rb'"resource(?:_link)?"')


def relink(result: Result, respell: Respell) -> None:
    """For the result of a tool or a prompt. One that is malformed passes as it is."""
    key = "content" if "content" in result else "messages"
    if key not in result or not _RESOURCE_BLOCK.search(memoryview(as_raw(result[key]))):
        return
    with suppress(MCPError):
        items: list[Fields] = field(result, key, list[RawFields], [])
        for item in items:
            if key == "content":
                _relink_block(item, respell)
            else:
                item["content"] = block = field(item, "content", RawFields, {})
                _relink_block(block, respell)
        result[key] = items


def _relink_block(block: Fields, respell: Respell) -> None:
    kind = field(block, "type", str)
    if kind == "resource_link":
        _respell_uri(block, respell)
    elif kind == "resource":
        block["resource"] = resource = field(block, "resource", RawFields, {})
        _respell_uri(resource, respell)


def relink_contents(result: Result, respell: Respell) -> None:
    """For the result of reading a resource."""
    with suppress(MCPError):
        result["contents"] = parts = field(result, "contents", list[RawFields], [])
        for part in parts:
            _respell_uri(part, respell)


def _respell_uri(fields: Fields, respell: Respell) -> None:
    if uri := field(fields, "uri", str):
        fields["uri"] = respell(uri)
