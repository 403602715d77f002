"""Calls whose client is away fetching answers. No request is running, but the call is not over."""

import time
import weakref

from mcpyard.core.call import InputRequired, Waiting

_MAX_CALLS = 4096
_RECENT_SECONDS = 60.0


class UnansweredCalls:
    def __init__(self) -> None:
        # By the hash of the state. A call that expires must not be kept alive from here.
        self._calls: dict[int, tuple[float, weakref.ref[Waiting] | None]] = {}

    def __bool__(self) -> bool:
        """Of a call that is not parked in this process, we know only when it asked."""
        recently = time.monotonic() - _RECENT_SECONDS
        return any(
            (waiting := parked()) and waiting.is_parked if parked else asked > recently
            for asked, parked in self._calls.values()
        )

    def add(self, outcome: InputRequired) -> None:
        if outcome.state is None:
            return
        if len(self._calls) >= _MAX_CALLS:
            del self._calls[next(iter(self._calls))]
        reference = weakref.ref(outcome.waiting) if outcome.waiting else None
        self._calls[hash(outcome.state)] = time.monotonic(), reference

    def resumed(self, state: str) -> None:
        self._calls.pop(hash(state), None)
