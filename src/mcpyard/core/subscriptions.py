"""Both sides of `subscriptions/listen`: a call that acknowledges, then emits until cancelled.

One addition never reaches the wire. A listen call with a log level also receives what a server
says outside any call, because clients with a session expect that.
"""

import asyncio
import time
from collections.abc import Callable, Iterable

from msgspec import Struct
from msgspec.structs import replace

from mcpyard.core.background import backoff
from mcpyard.core.call import Call, Handler, Result
from mcpyard.wire.errors import INVALID_PARAMS, ConnectionFailed, MCPError
from mcpyard.wire.fields import Fields, field, required
from mcpyard.wire.methods import ACKNOWLEDGED, CHANGE_FILTERS, LOG, RESOURCE_UPDATED

MAX_WATCHED = 1024
_STEADY_SECONDS = 10


class Interests(Struct, frozen=True):
    changes: frozenset[str] = frozenset()  # Methods of list-change notifications.
    uris: tuple[str, ...] = ()

    @classmethod
    def of(cls, params: Fields) -> "Interests":
        """Read a listen request, or its acknowledgement."""
        wanted = required(params, "notifications", dict)
        uris = field(wanted, "resourceSubscriptions", list[str], [])
        if len(uris) > MAX_WATCHED:
            raise MCPError(f"At most {MAX_WATCHED} resources can be watched.", INVALID_PARAMS)
        changes = (method for method, key in CHANGE_FILTERS.items() if wanted.get(key) is True)
        return cls(frozenset(changes), tuple(dict.fromkeys(uris)))

    def as_params(self) -> Fields:
        wanted: Fields = {CHANGE_FILTERS[method]: True for method in sorted(self.changes)}
        if self.uris:
            wanted["resourceSubscriptions"] = self.uris
        return {"notifications": wanted}

    def everything(self) -> list[tuple[str, Fields]]:
        """The notifications that say that all of it has changed."""
        lists: list[tuple[str, Fields]] = [(method, {}) for method in sorted(self.changes)]
        return lists + [(RESOURCE_UPDATED, {"uri": uri}) for uri in self.uris]

    def covers(self, uri: str) -> bool:
        """A server may report a change to something inside the resource that is watched."""
        return any(
            uri == watched or uri.startswith(watched.rstrip("/") + "/") for watched in self.uris
        )


ALL_CHANGES = Interests(frozenset(CHANGE_FILTERS))


class Broadcast:
    """The open listen calls of one source."""

    def __init__(self) -> None:
        self._listeners: dict[asyncio.Future[Result], tuple[Call, Interests]] = {}

    def __len__(self) -> int:
        return len(self._listeners)

    async def serve(self, call: Call, accepted: Interests) -> Result:
        ended: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._listeners[ended] = call, accepted
        try:
            call.emit(ACKNOWLEDGED, accepted.as_params())
            return await ended
        finally:
            del self._listeners[ended]

    def publish(self, method: str, params: Fields) -> None:
        for call in self._audience(method, params):
            call.emit(method, params)

    def _audience(self, method: str, params: Fields) -> Iterable[Call]:
        listeners = self._listeners.values()
        if method in CHANGE_FILTERS:
            return [call for call, wanted in listeners if method in wanted.changes]
        if method == RESOURCE_UPDATED:
            uri = required(params, "uri", str)
            return [call for call, wanted in listeners if wanted.covers(uri)]
        level = field(params, "level", str, "info") if method == LOG else "emergency"
        return [call for call, _ in listeners if call.wants_log(level)]

    def close(self, error: MCPError) -> None:
        for ended in self._listeners:
            if not ended.done():
                ended.set_exception(error)


class Subscription:
    """A listen call running in its own task. `call.emit` gets all but the acknowledgement."""

    def __init__(self, handler: Handler, call: Call) -> None:
        self._acknowledged = asyncio.Event()
        self._accepted = Interests()
        self._emit = call.emit
        self.error: MCPError | None = None
        self.task = asyncio.create_task(self._run(handler, replace(call, emit=self._receive)))
        self.task.add_done_callback(lambda _: self._acknowledged.set())

    async def _run(self, handler: Handler, call: Call) -> None:
        try:
            await handler(call)
        except MCPError as error:
            self.error = error

    def _receive(self, method: str, params: Fields) -> None:
        if method == ACKNOWLEDGED:
            self._accepted = Interests.of(params)
            self._acknowledged.set()
        else:
            self._emit(method, params)

    async def accepted(self) -> Interests:
        await self._acknowledged.wait()
        if self.error:
            raise self.error
        return self._accepted

    def cancel(self) -> None:
        self.task.cancel()

    async def close(self) -> None:
        self.task.cancel()
        await asyncio.wait([self.task])


async def keep_listening(handler: Handler, call: Call, is_open: Callable[[], bool]) -> Result:
    """Listen again whenever the stream breaks or ends, for as long as `is_open()`.

    What changed during a gap is unknown, so everything that is watched is then reported as changed.
    """
    acknowledged = False

    def emit(method: str, params: Fields) -> None:
        nonlocal acknowledged
        if method != ACKNOWLEDGED or not acknowledged:
            acknowledged = acknowledged or method == ACKNOWLEDGED
            call.emit(method, params)
            return
        for change in Interests.of(params).everything():
            call.emit(*change)

    failures = 0
    while is_open():
        began = time.monotonic()
        try:
            await handler(replace(call, emit=emit))
        except ConnectionFailed:
            if not acknowledged:
                raise
        failures = 1 if time.monotonic() - began > _STEADY_SECONDS else failures + 1
        if is_open():
            await asyncio.sleep(backoff(failures))
    return {}
