"""Newline-delimited messages out of a byte stream."""

from mcpyard.wire.jsonrpc import EDGE_BYTES, MAX_MESSAGE_BYTES, Malformed, too_large


class LineSplitter:
    """Yields each non-blank line, and one refusal in place of a line that is over the limit."""

    def __init__(self, limit: int = MAX_MESSAGE_BYTES) -> None:
        self._limit = limit
        self._parts: list[bytes] = []
        self._size = 0
        self._head = b""
        self._tail = b""
        self._refused = False

    def feed(self, chunk: bytes) -> list[bytes | Malformed]:
        found: list[bytes | Malformed] = []
        start = 0
        while (end := chunk.find(b"\n", start)) >= 0:
            line = chunk[start:end]
            start = end + 1
            if self._size or len(line) > self._limit:
                self._hold(line, found)
                line = self._release(found)
            if line and not line.isspace():
                found.append(line)
        if start < len(chunk):
            self._hold(chunk[start:], found)
        return found

    def _hold(self, piece: bytes, found: list[bytes | Malformed]) -> None:
        self._size += len(piece)
        self._head += piece[: EDGE_BYTES - len(self._head)]
        self._tail = (self._tail + piece[-EDGE_BYTES:])[-EDGE_BYTES:]
        if self._size <= self._limit:
            self._parts.append(piece)
        elif not self._refused:
            self._parts.clear()
            refusal = too_large(self._head)
            # Without an id at the front, the refusal waits for the end, where the id may be.
            if refusal.request_id is not None:
                self._refused = True
                found.append(refusal)

    def _release(self, found: list[bytes | Malformed]) -> bytes:
        if self._size > self._limit and not self._refused:
            found.append(too_large(self._head, self._tail))
        line = b"".join(self._parts)
        self._parts.clear()
        self._size, self._head, self._tail, self._refused = 0, b"", b"", False
        return line
