"""How many runs of each agent work at once in this hub."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from mcpyard.hub.upstream.gate import ConcurrencyLimit
from mcpyard.wire.errors import MCPError


class RunSlots:
    def __init__(self) -> None:
        self._gates: dict[str, ConcurrencyLimit] = {}
        self._waits: Counter[tuple[str | None, str]] = Counter()  # Which agent waits for which.

    @asynccontextmanager
    async def turn(self, agent: str, slots: int, waiter: str | None) -> AsyncIterator[None]:
        """`waiter` is the agent that delegates, and that keeps its own place meanwhile."""
        gate = self._gates.setdefault(agent, ConcurrencyLimit(agent, slots))
        gate.resize(slots)
        self._waits[waiter, agent] += 1
        try:
            if waiter and self._waits_for(agent, waiter):
                gate.inside += 1  # Those inside wait for the waiter, so none would ever leave.
            elif not gate.try_enter():
                await _wait_at(gate, agent)
            try:
                yield
            finally:
                gate.leave()
        finally:
            self._waits -= Counter([(waiter, agent)])

    def _waits_for(self, first: str, last: str) -> bool:
        reached = {first}
        while more := {to for start, to in self._waits if start in reached} - reached:
            reached |= more
        return last in reached


async def _wait_at(gate: ConcurrencyLimit, agent: str) -> None:
    try:
        await gate.wait_to_enter()
    except MCPError:
        remedy = 'Try again later, or raise its "concurrency".'
        raise MCPError(f"Too many runs are waiting for {agent}. {remedy}") from None
