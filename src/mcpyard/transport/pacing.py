"""Working through a peer's output in short turns, so that a flood holds up nobody else."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator

TURN_SECONDS = 0.001
_PIECE_BYTES = 2048


def pieces(data: bytes) -> Iterator[bytes]:
    """A few lines at a time. A long line stays whole, since its cost is not in finding its end."""
    start = 0
    while start < len(data):
        end = data.find(b"\n", start + _PIECE_BYTES) + 1 or len(data)
        yield data[start:end]
        start = end


class PacedReader:
    """Loses nothing: while it is behind, the pipe is not read, and so its writer has to wait."""

    def __init__(self, pipe: asyncio.ReadTransport, consume: Callable[[bytes], None]) -> None:
        self._pipe = pipe
        self._consume = consume
        self._backlog: deque[Iterator[bytes]] = deque()
        self.is_behind = False
        self.turns = 0

    def feed(self, data: bytes) -> None:
        if len(data) <= _PIECE_BYTES and not self.is_behind:
            self._consume(data)
            return
        self._backlog.append(pieces(data))
        if not self.is_behind:
            self._take_turn()

    def _take_turn(self) -> None:
        self.turns += 1
        deadline = time.monotonic() + TURN_SECONDS
        try:
            while self._backlog and time.monotonic() < deadline:
                if piece := next(self._backlog[0], None):
                    self._consume(piece)
                else:
                    self._backlog.popleft()
        finally:
            was_behind, self.is_behind = self.is_behind, bool(self._backlog)
            if self.is_behind:
                asyncio.get_running_loop().call_soon(self._take_turn)
            if self.is_behind != was_behind and not self._pipe.is_closing():
                (self._pipe.pause_reading if self.is_behind else self._pipe.resume_reading)()
