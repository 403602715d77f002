"""Warnings about a peer that may repeat itself without end."""

import logging
import time
from collections.abc import Callable

log = logging.getLogger("mcpyard")

_BURST = 20
_PERIOD_SECONDS = 10.0
_LONGEST = 2000
LONGEST_QUOTE = 64 * 1024  # Masking any more of a peer's words would hold up the event loop.


def excerpt(words: str | bytes, redact: Callable[[str], str]) -> str:
    """The start of a peer's words. They are masked first, as half a secret would not be found."""
    head = words[:LONGEST_QUOTE]
    text = redact(head if isinstance(head, str) else head.decode(errors="replace"))
    if len(words) > LONGEST_QUOTE:
        text = text[: -LONGEST_QUOTE // 8]  # A secret may have been cut in two there.
    return text[:_LONGEST].rstrip()


class WarningLimiter:
    def __init__(self, source: str, redact: Callable[[str], str] = str) -> None:
        self._redact = redact
        self._source = source
        self._count = 0
        self._period_ends = 0.0

    def warn(self, text: str | bytes, lead: str = "") -> None:
        """`text` is masked only if it is shown."""
        if (now := time.monotonic()) > self._period_ends:
            self._count, self._period_ends = 0, now + _PERIOD_SECONDS
        self._count += 1
        if self._count <= _BURST:
            log.warning("%s%s", lead, excerpt(text, self._redact))
        elif self._count == _BURST + 1:
            log.warning("%s: further warnings are left out for a few seconds.", self._source)
