"""The last lines that each server wrote to stderr, with its secrets already masked."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import AsyncGenerator

from msgspec import Struct

LINES = 500
_MAX_SERVERS = 256
_GLANCE_SECONDS = 0.2


class StderrLine(Struct):
    """`at` is in seconds since the epoch."""

    number: int
    at: float
    text: str


class StderrTails:
    def __init__(self) -> None:
        self._tails: dict[str, deque[StderrLine]] = {}
        self._numbers = itertools.count(1)

    def add(self, key: str, text: str) -> None:
        if key not in self._tails:
            if len(self._tails) >= _MAX_SERVERS:
                del self._tails[next(iter(self._tails))]
            self._tails[key] = deque(maxlen=LINES)
        self._tails[key].append(StderrLine(next(self._numbers), time.time(), text))

    async def follow(self, key: str) -> AsyncGenerator[list[StderrLine], None]:
        """What is kept, then what comes. A flood costs a follower no more than a trickle."""
        lines, seen = list(self._tails.get(key, ())), 0
        yield lines
        while True:
            seen = lines[-1].number if lines else seen
            await asyncio.sleep(_GLANCE_SECONDS)
            if lines := [line for line in self._tails.get(key, ()) if line.number > seen]:
                yield lines
