"""Keeping requests that were turned away at the door from flooding the log."""

import asyncio
from collections import Counter
from collections.abc import Callable

from msgspec import Struct

_PERIOD_SECONDS = 60.0
_DISTINCT = 20  # In a period, for strangers and again for those who are known.


class RefusedRequest(Struct, frozen=True):
    principal: str  # Empty for a stranger.
    address: str
    path: str
    reason: str


class RefusalCounter:
    """The first of each sort is reported at once, and the rest as a count when the period ends."""

    def __init__(self, report: Callable[[RefusedRequest, int], None]) -> None:
        self._report = report
        self._repeats: dict[bool, Counter[RefusedRequest]] = {True: Counter(), False: Counter()}
        self._timer: asyncio.TimerHandle | None = None

    def add(self, refusal: RefusedRequest) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_PERIOD_SECONDS, self.sum_up)
        repeats = self._repeats[bool(refusal.principal)]
        if refusal in repeats:
            repeats[refusal] += 1
        elif len(repeats) < _DISTINCT:
            repeats[refusal] = 0
            self._report(refusal, 1)
        else:
            repeats[RefusedRequest(refusal.principal and "*", "*", "*", "Too many to list.")] += 1

    def sum_up(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        for repeats in self._repeats.values():
            for refusal, count in (+repeats).items():
                self._report(refusal, count)
            repeats.clear()
