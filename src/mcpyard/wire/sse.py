"""Server-sent events: framing and parsing."""

from msgspec import Struct

from mcpyard.wire.errors import INVALID_REQUEST, MCPError
from mcpyard.wire.jsonrpc import MAX_MESSAGE_BYTES, TOO_LARGE, one_line

KEEP_ALIVE = b": keep-alive\n\n"
_FIELD_ROOM = 1024  # Field names and ids count towards the limit too.


def frame(data: bytes, *, name: bytes = b"message", event_id: bytes | None = None) -> bytes:
    head = b"event: %s\n" % name if event_id is None else b"id: %s\nevent: %s\n" % (event_id, name)
    return b"".join((head, b"data: ", one_line(data), b"\n\n"))


class SseEvent(Struct):
    name: str
    data: bytes


class EventParser:
    """Parses one stream, in chunks of any size. `last_id` and `retry` say how to resume it."""

    def __init__(self, limit: int = MAX_MESSAGE_BYTES) -> None:
        self.last_id: str | None = None
        self.retry: float | None = None
        self._limit = limit + _FIELD_ROOM
        self.restart()

    def restart(self) -> None:
        """Begin a resumed stream: an event that was cut off is dropped, with its id."""
        self._partial: list[bytes] = []
        self._data: list[bytes] = []
        self._name = ""
        self._id = self.last_id
        self._size = 0
        self._after_cr = False
        self._first_line = True

    def feed(self, chunk: bytes) -> list[SseEvent]:
        if not chunk:
            return []
        skip_lf = self._after_cr and chunk.startswith(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        events: list[SseEvent] = []
        for piece in (chunk[1:] if skip_lf else chunk).splitlines(keepends=True):
            self._size += len(piece)
            if self._size > self._limit:
                raise MCPError(TOO_LARGE, INVALID_REQUEST)
            self._partial.append(piece)
            if piece.endswith((b"\n", b"\r")):
                line = b"".join(self._partial).rstrip(b"\r\n")
                self._partial.clear()
                self._read_line(line, events)
        return events

    def _read_line(self, line: bytes, events: list[SseEvent]) -> None:
        if self._first_line:
            self._first_line = False
            line = line.removeprefix(b"\xef\xbb\xbf")
        if not line:
            self.last_id = self._id
            if data := b"\n".join(self._data):
                events.append(SseEvent(self._name or "message", data))
            self._data, self._name, self._size = [], "", 0
            return
        key, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if key == b"data":
            self._data.append(value)
        elif key == b"event":
            self._name = value.decode(errors="replace")
        elif key == b"id" and b"\0" not in value:
            self._id = value.decode(errors="replace") or None
        elif key == b"retry" and value.isdigit() and len(value) < 10:
            self.retry = int(value) / 1000
        elif not key:
            self._size -= len(line) + 1  # Comments are not kept, and may go on for ever.
