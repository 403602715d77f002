"""The bounds, over all sessions together, on what streams keep so that a client can resume them."""

import asyncio
import time
from typing import Protocol

_MIB = 1024 * 1024
_LARGE_BYTES = _MIB // 2
_OVERHEAD_BYTES = 2048  # Of an empty stream, so that their number is bounded too.


class Kept(Protocol):
    def forget(self) -> None: ...


class _Pool:
    """The oldest go first. The newest stays for its time, whatever its size."""

    def __init__(self, room: int, seconds: float) -> None:
        self._room = room
        self._seconds = seconds
        self._entries: dict[Kept, tuple[int, float]] = {}  # With the size and the time to go.
        self._size = 0
        self._timer: asyncio.TimerHandle | None = None

    def add(self, stream: Kept, size: int) -> None:
        self._entries[stream] = size, time.monotonic() + self._seconds
        self._size += size
        self._trim()

    def discard(self, stream: Kept) -> None:
        if entry := self._entries.pop(stream, None):
            self._size -= entry[0]

    def _trim(self) -> None:
        now = time.monotonic()
        while self._entries:
            oldest, (_, expires) = next(iter(self._entries.items()))
            if expires > now and (self._size <= self._room or len(self._entries) == 1):
                if self._timer is None:
                    self._timer = asyncio.get_running_loop().call_later(expires - now, self._wake)
                return
            self.discard(oldest)
            oldest.forget()

    def _wake(self) -> None:
        self._timer = None
        self._trim()


class Retention:
    """What was written whole has probably arrived, so it never pushes out what has not."""

    def __init__(self) -> None:
        self._unsent = _Pool(128 * _MIB, 180)
        self._sent = _Pool(8 * _MIB, 180)
        self._sent_large = _Pool(16 * _MIB, 10)

    def keep(self, stream: Kept, size: int, *, sent: bool) -> None:
        self.discard(stream)
        sent_pool = self._sent_large if size > _LARGE_BYTES else self._sent
        (sent_pool if sent else self._unsent).add(stream, size + _OVERHEAD_BYTES)

    def discard(self, stream: Kept) -> None:
        for pool in (self._unsent, self._sent, self._sent_large):
            pool.discard(stream)
