"""The last lines that each server wrote to stderr, with its secrets already masked."""

import asyncio
import itertools
import logging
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


class StderrTails(logging.Filter):
    """It sees every line, but lets through to the log only what the log was set to show."""

    def __init__(self) -> None:
        super().__init__()
        self._tails: dict[str, deque[StderrLine]] = {}
        self._numbers = itertools.count(1)
        logger = logging.getLogger("mcpyard.stderr")
        self._is_logged = logger.isEnabledFor(logging.INFO)
        logger.setLevel(logging.INFO)
        logger.addFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        key, text = map(str, record.args or ())
        if key not in self._tails:
            if len(self._tails) >= _MAX_SERVERS:
                del self._tails[next(iter(self._tails))]
            self._tails[key] = deque(maxlen=LINES)
        self._tails[key].append(StderrLine(next(self._numbers), record.created, text))
        return self._is_logged

    async def follow(self, key: str) -> AsyncGenerator[list[StderrLine], None]:
        """What is kept, then what comes. A flood costs a follower no more than a trickle."""
        lines, seen = list(self._tails.get(key, ())), 0
        yield lines
        while True:
            seen = lines[-1].number if lines else seen
            await asyncio.sleep(_GLANCE_SECONDS)
            if lines := [line for line in self._tails.get(key, ()) if line.number > seen]:
                yield lines
