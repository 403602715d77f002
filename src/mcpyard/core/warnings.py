"""Warnings about a peer that may repeat itself without end."""

import logging
import time

log = logging.getLogger("mcpyard")

_BURST = 20
_PERIOD_SECONDS = 10.0
_LONGEST = 2000


class Warnings:
    def __init__(self, source: str) -> None:
        self._source = source
        self._count = 0
        self._period_ends = 0.0

    def warn(self, text: str) -> None:
        if (now := time.monotonic()) > self._period_ends:
            self._count, self._period_ends = 0, now + _PERIOD_SECONDS
        self._count += 1
        if self._count <= _BURST:
            log.warning("%s", text[:_LONGEST])
        elif self._count == _BURST + 1:
            log.warning("%s: further warnings are left out for a few seconds.", self._source)
