"""Writing lines to a pipe."""

import asyncio
from collections.abc import Callable

from mcpyard.wire.jsonrpc import one_line

DRAIN_SECONDS = 10.0  # How long calls in flight may go on when serving stops.
MAX_UNREAD_BYTES = 16 * 1024 * 1024
_FLUSH_BYTES = 64 * 1024


class LineWriter:
    """Gathers the messages of one turn of the event loop into one write."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write
        self._call_soon = asyncio.get_running_loop().call_soon
        self._lines: list[bytes] = []
        self._size = 0

    def send(self, data: bytes) -> None:
        if not self._lines:
            self._call_soon(self.flush)
        self._lines.append(one_line(data))
        self._size += len(data)
        if self._size > _FLUSH_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._lines:
            lines, self._lines, self._size = self._lines, [], 0
            lines.append(b"")
            self._write(b"\n".join(lines))
