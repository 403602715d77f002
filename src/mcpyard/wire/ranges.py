"""Reading part of a resource. MCP has no way to ask for that, so the range travels in `_meta`.

A server that applied the range repeats it in its result's `_meta`. Any other server ignores it and
returns the whole, which the client then cuts.
"""

from contextlib import suppress
from typing import Annotated, Literal

from msgspec import Meta, Struct

from mcpyard.wire.types import ResourceContents

RANGE_KEY = "mcpyard/range"

_Offset = Annotated[int, Meta(ge=0)]


class Range(Struct, omit_defaults=True):
    """From `start` up to but not including `stop`, counted from zero."""

    unit: Literal["lines", "bytes"]
    start: _Offset = 0
    stop: _Offset | None = None


class RangeCutter:
    """Keeps what lies inside a range, from chunks of any size, and says when to stop reading."""

    def __init__(self, wanted: Range, position: int = 0) -> None:
        self._wanted = wanted
        self._position = position

    @property
    def done(self) -> bool:
        return self._wanted.stop is not None and self._position >= self._wanted.stop

    def cut(self, chunk: bytes) -> bytes:
        start = max(self._wanted.start - self._position, 0)
        stop = None if self._wanted.stop is None else max(self._wanted.stop - self._position, 0)
        if self._wanted.unit == "bytes":
            self._position += len(chunk)
            return chunk[start:stop]
        breaks = chunk.count(b"\n")
        self._position += breaks
        if start > breaks:
            return b""
        end = None if stop is None else _after_break(chunk, stop)
        return chunk[_after_break(chunk, start) : end]


def _after_break(chunk: bytes, count: int) -> int:
    position = 0
    for _ in range(count):
        position = chunk.find(b"\n", position) + 1
        if not position:
            return len(chunk)
    return position


def as_contents(uri: str, data: bytes, mime_type: str | None, *, textual: bool) -> ResourceContents:
    """Text that is not UTF-8, as when a range of bytes splits a character, goes as a blob."""
    if textual:
        with suppress(UnicodeDecodeError):
            return ResourceContents(uri, text=data.decode(), mime_type=mime_type or "text/plain")
    return ResourceContents(uri, blob=data, mime_type=mime_type or "application/octet-stream")
