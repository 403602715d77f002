"""Reading results into types, without letting one odd item spoil the rest."""

import logging
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from mcpyard.client.answering import typed
from mcpyard.core.call import Result
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import field
from mcpyard.wire.ranges import RANGE_KEY, Range, RangeCutter, as_contents
from mcpyard.wire.types import Content, ResourceContents, ResourceResult, Text, ToolResult

T = TypeVar("T")

log = logging.getLogger("mcpyard")


def listed(items: list[Raw], kind: type[T]) -> list[T]:
    readable = []
    for item in items:
        try:
            readable.append(typed(item, kind))
        except MCPError as error:
            log.warning("%s It is left out: %.80s", error.message, bytes(item).decode())
    return readable


def tool_result(result: Result) -> ToolResult:
    try:
        return typed(result, ToolResult)
    except MCPError:
        blocks = [_block(raw) for raw in field(result, "content", list[Raw], [])]
        return typed({**result, "content": blocks}, ToolResult)


def _block(raw: Raw) -> Any:
    """Content of a type that is newer than this library is kept, as its JSON."""
    try:
        return msgspec.json.decode(raw, type=Content)
    except msgspec.DecodeError:
        return Text(bytes(raw).decode())


def resource_result(result: Result, wanted: Range | None) -> ResourceResult:
    read = typed(result, ResourceResult)
    if wanted and RANGE_KEY not in (read.meta or {}):
        read.contents = [_cut(part, wanted) for part in read.contents]
    return read


def _cut(part: ResourceContents, wanted: Range) -> ResourceContents:
    data = RangeCutter(wanted).cut(part.blob or (part.text or "").encode())
    return as_contents(part.uri, data, part.mime_type, textual=part.text is not None)


def as_range(lines: int | range | None, byte_range: range | None) -> Range | None:
    if lines is not None and byte_range is not None:
        raise ValueError("Give either lines or byte_range.")
    span = range(lines) if isinstance(lines, int) else byte_range if lines is None else lines
    if span is None:
        return None
    if span.step != 1 or span.start < 0 or span.stop < 0:
        raise ValueError("A range counts up from zero, in steps of one.")
    return Range("bytes" if lines is None else "lines", span.start, span.stop)
