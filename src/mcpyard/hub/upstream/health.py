"""How a server has been doing, and the last lines that it wrote to stderr."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from datetime import UTC, datetime

from msgspec import Struct

from mcpyard.era.outbound.connection import Connection
from mcpyard.wire.errors import ConnectionFailed, MCPError
from mcpyard.wire.jsonrpc import RequestId

HISTORY = 20
_PROBE_SECONDS = 10.0
_MISSED_CHECKS = 3
LINES = 500
_MAX_SERVERS = 256
_POLL_SECONDS = 0.2


class Check(Struct, rename="camel", omit_defaults=True):
    """A probe, a start that failed or a crash: it has either a latency or an error."""

    at: str
    latency_ms: float | None = None
    error: str | None = None


class Health:
    def __init__(self) -> None:
        self.history: deque[Check] = deque(maxlen=HISTORY)
        self.last_error: Check | None = None
        self.failures_in_a_row = 0

    async def watch(self, connection: Connection, interval: Callable[[], float]) -> None:
        """Ends the connection if the server hangs. A check keeps no server from going idle."""
        silence: Silence | None = None  # Some servers never answer one, and work all the same.
        while True:
            await self._probe(connection, interval())
            if not self.failures_in_a_row:
                silence = Silence(connection)
            elif silence and silence.count_miss() >= _MISSED_CHECKS:
                break
            await asyncio.sleep(interval())
        reason = f"failed {_MISSED_CHECKS} health checks in a row, so it is restarted."
        connection.link.closed(ConnectionFailed(f"{connection.link.name} {reason}"))

    async def _probe(self, connection: Connection, interval: float) -> None:
        began = time.perf_counter()
        try:
            await connection.probe(min(_PROBE_SECONDS, max(interval, 1)))
        except MCPError as error:
            if not connection.link.ended.done():  # Otherwise it is recorded as the crash it is.
                self.failed(MCPError(connection.link.channel.redact(error.message)))
        else:
            self.failures_in_a_row = 0
            self.history.append(Check(_now(), round((time.perf_counter() - began) * 1000, 2)))

    def failed(self, error: MCPError) -> None:
        self.failures_in_a_row += 1
        self.last_error = Check(_now(), error=error.message)
        self.history.append(self.last_error)


class Silence:
    """Counts the missed checks that no call explains.

    A server with one thread cannot answer while it works. But only a call that was open at the
    first miss can be what it works on, so the retries that come later excuse nothing.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._signs_of_life: int | None = None
        self._excuses: set[RequestId] = set()
        self._misses = 0

    def count_miss(self) -> int:
        link = self._connection.link
        if link.signs_of_life != self._signs_of_life:
            self._signs_of_life, self._misses = link.signs_of_life, 0
            self._excuses = {request.request_id for request in self._connection.open_calls()}
        self._misses += self._excuses.isdisjoint(link.pending)
        return self._misses


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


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

    def kept(self, key: str) -> list[StderrLine]:
        return list(self._tails.get(key, ()))

    async def follow(self, key: str) -> AsyncGenerator[list[StderrLine], None]:
        """What is kept, then what comes. A flood costs a follower no more than a trickle."""
        lines, seen = self.kept(key), 0
        yield lines
        while True:
            seen = lines[-1].number if lines else seen
            await asyncio.sleep(_POLL_SECONDS)
            if lines := [line for line in self._tails.get(key, ()) if line.number > seen]:
                yield lines
