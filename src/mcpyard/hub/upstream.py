"""One running instance of a configured server: started, watched, restarted and stopped."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Literal, Protocol

from mcpyard.config.model import ServerEntry
from mcpyard.core.background import Background, backoff, within
from mcpyard.core.call import Call, Caller, Outcome, Result
from mcpyard.core.parking import Parking
from mcpyard.core.subscriptions import ALL_CHANGES, Subscription, keep_listening
from mcpyard.era.outbound.channel import message_for
from mcpyard.era.outbound.connection import Connection
from mcpyard.hub.gate import Gate
from mcpyard.hub.health import Health, Silence
from mcpyard.hub.listing import Lister, Listing
from mcpyard.transport.authorizing import LoginRequired
from mcpyard.wire import methods
from mcpyard.wire.errors import ConfigError, ConnectionFailed, MCPError
from mcpyard.wire.fields import Fields

log = logging.getLogger("mcpyard")

State = Literal["idle", "starting", "ready", "failed"]

_STEADY_SECONDS = 10.0  # A server that ran this long has its earlier failures forgotten.
_LONGEST_BACKOFF = 60.0
_CALLS_WAIT_SECONDS = 2.0  # A call waits for a restart that is this close.
_ACKNOWLEDGE_SECONDS = 1.0
_SLOW_LIST_SECONDS = 2.0
_MISSED_CHECKS = 3
_IDLE_GLANCE_SECONDS = 10.0  # An edit may have shortened the wait.
_DRAIN_POLL_SECONDS = 0.05


class Observer(Protocol):
    def listing_read(self, upstream: "Upstream", *, changed: bool) -> None: ...

    def state_changed(self, upstream: "Upstream") -> None: ...

    def said(self, upstream: "Upstream", served: set[str], method: str, params: Fields) -> None:
        """A notification that belongs to no call may be about any principal that was served."""


class Upstream:
    def __init__(self, key: str, entry: ServerEntry, caller: Caller, observer: Observer) -> None:
        """`caller` is who the hub's own requests, such as lists, are made for."""
        self.key = key
        self.entry = entry
        self.listing: Listing | None = None
        self.parking = Parking()
        self.health = Health()
        self.state: State = "idle"
        self.failure: MCPError | None = None
        self.revision: str | None = None
        self.transport: str | None = None  # As detected, for a URL.
        self.discovery: Result = {}
        self.used = False
        self._unconfirmed = True  # Whether lists should wait for it.
        self._drain_seconds = 0.0
        self._stop_cause = ""
        self._caller = caller
        self._observer = observer
        self._gate = Gate(key, entry.max_calls)
        self._connection: Connection | None = None
        self._lister: Lister | None = None
        self._supervisor: asyncio.Task[None] | None = None
        self._leaving: set[asyncio.Task[None]] = set()  # Supervisors that are still cleaning up.
        self._stirred = asyncio.Event()  # Set, and replaced, at each change of state.
        self._retry_at = 0.0
        self._hurry = asyncio.Event()
        self._needed_until = 0.0
        self._watchers = 0
        self._closed = False

    def configure(self, entry: ServerEntry, connect: Callable[[], Awaitable[Connection]]) -> None:
        """Take settings that need no restart, and the way to make the next connection."""
        self.entry = entry
        self._connect = connect
        self._gate.resize(entry.max_calls)
        self.parking.timeout = entry.question_timeout
        self._needed_until = min(self._needed_until, time.monotonic() + entry.idle_timeout)

    def begin_anew(self, listing: Listing | None, doubtful: bool, *, drain_seconds: float) -> None:
        """Leave the present process, if any, to finish its calls. Start another only if needed."""
        was_needed = self._watchers or (self.state == "ready" and self.entry.keep_alive)
        self.failure, self.used = None, False
        # The old tools stay listed until the new ones are known, so that clients see no gap.
        self.listing, self._unconfirmed = listing or self.listing, doubtful
        self._detach(drain_seconds)
        if doubtful or was_needed:
            self.start()
        else:
            self._enter("idle")

    @property
    def list_errors(self) -> dict[methods.ListKind, str]:
        return self._lister.errors if self._lister else {}

    @property
    def listed_in_full(self) -> bool:
        return self._lister is not None and self._lister.complete

    @property
    def calls(self) -> int:
        return self._gate.inside

    async def __call__(self, call: Call) -> Outcome:
        self.used = True
        if call.state is not None:
            self._gate.inside += 1  # The calls that hold the slots may be waiting for this answer.
        elif not self._gate.try_enter():
            await self._gate.wait_to_enter(call.caller.principal)
        try:
            call.timeout = self.entry.call_timeout
            if call.state in self.parking:  # Its process may be one that is being replaced.
                return await self.parking.resume(call)
            try:
                return await (self._connection or await self._connected(call.caller))(call)
            except ConnectionFailed as error:
                if error.sent or self._connection is None or not self._connection.link.ended.done():
                    raise
            # The connection was already dead, so the call never left.
            await self._stirred.wait()
            return await (await self._connected(call.caller))(call)
        finally:
            self._gate.leave()
            self.keep_for(self.entry.idle_timeout)

    def keep_for(self, seconds: float) -> None:
        self._needed_until = max(self._needed_until, time.monotonic() + seconds)

    def start(self) -> None:
        if self._closed or (self._supervisor and not self._supervisor.done()):
            return
        self.keep_for(self.entry.idle_timeout)
        self._enter("starting")
        self._supervisor = asyncio.create_task(self._supervise())

    def restart(self) -> None:
        """At once, and whatever the backoff: one reason to ask for this is that it hangs."""
        self.failure, self._unconfirmed = None, True
        self._detach(0, "an administrator restarted it")
        self.start()

    def _detach(self, drain_seconds: float, cause: str | None = None) -> None:
        if self._supervisor and not self._supervisor.done():
            usual = "its configuration changed" if drain_seconds else "the hub stopped"
            self._drain_seconds, self._stop_cause = drain_seconds, cause or usual
            self._supervisor.cancel()
        self._let_go()

    def _let_go(self) -> None:
        if self._supervisor and not self._supervisor.done():
            self._leaving.add(self._supervisor)
            self._supervisor.add_done_callback(self._leaving.discard)
        self._supervisor = self._connection = self._lister = None

    async def stop(self, drain_seconds: float = 0) -> None:
        """End the process or session. The next call starts another."""
        self._detach(drain_seconds)
        self._enter("idle")
        if self._leaving:
            await asyncio.wait(self._leaving)

    async def close(self, drain_seconds: float = 0) -> None:
        self._closed = True
        await self.stop(drain_seconds)
        self.parking.close()

    @property
    def unsettled(self) -> bool:
        """Whether its listing is about to arrive or to change."""
        if self.state == "starting":
            return self._unconfirmed and self.failure is None
        return bool(self._lister and self._lister.reading)

    async def settled(self) -> None:
        while self.state == "starting":
            await self._stirred.wait()
        if self._lister and (reading := self._lister.reading):
            await asyncio.wait(reading)

    def refresh_if_stale(self, kind: methods.ListKind) -> None:
        if self._lister and self.state == "ready":
            self._lister.refresh_if_stale(kind)

    async def ready(self, caller: Caller | None = None) -> None:
        """Start it if need be, and wait for its lists. Raises what `caller` may know of a fault."""
        await self._connected(caller or (None if self.entry.shared else self._caller))
        await self.settled()

    async def _connected(self, caller: Caller | None) -> Connection:
        attempted = False
        while self._connection is None:
            if self._closed:
                raise ConnectionFailed(f"{self.key} has been stopped.", sent=False)
            if self.state == "failed":
                wait = self._retry_at - time.monotonic()
                if attempted or (wait > _CALLS_WAIT_SECONDS and not self.entry.url):
                    raise self._unavailable(wait, caller)
                self._hurry.set()  # Trying a URL again costs nothing, and it may well be back.
            self.start()
            attempted = attempted or self.state == "starting"
            await self._stirred.wait()
        return self._connection

    def _unavailable(self, wait: float, caller: Caller | None) -> ConnectionFailed:
        retry = f" The next attempt is in {wait:.0f} s." if 1 <= wait <= _LONGEST_BACKOFF else ""
        cause = self.failure and message_for(caller.principal if caller else None, self.failure)
        return ConnectionFailed(f"{self.key} is not running.{retry} {cause}", sent=False)

    def _enter(self, state: State) -> None:
        self.state = state
        stirred, self._stirred = self._stirred, asyncio.Event()
        stirred.set()
        if not self._closed:
            self._observer.state_changed(self)

    async def _supervise(self) -> None:
        if self._leaving and self.entry.command:
            await asyncio.wait(self._leaving)  # An earlier process may hold a port or a lock.
        failures = 0
        while True:
            began = time.monotonic()
            try:
                await self._live()
                return
            except MCPError as error:
                self.failure = error
            except Exception as error:
                log.exception("Unexpected error while running %s.", self.key)
                self.failure = MCPError(f"Unexpected {type(error).__name__}; see the hub's log.")
            self.health.failed(self.failure)
            steady = self.state == "ready" and time.monotonic() - began > _STEADY_SECONDS
            failures = 1 if steady else failures + 1
            if not await self._pause(backoff(failures, longest=_LONGEST_BACKOFF)):
                return
            self._enter("starting")

    async def _pause(self, seconds: float) -> bool:
        """Wait out the backoff. False if there is no point in trying again unasked."""
        unneeded = self.listing and not self._watchers and time.monotonic() > self._needed_until
        hopeless = bool(unneeded) or isinstance(self.failure, ConfigError | LoginRequired)
        self._retry_at = time.monotonic() + (0 if hopeless else seconds)
        self._hurry.clear()
        self._enter("failed")
        if hopeless:
            return False
        brief = min(seconds, _CALLS_WAIT_SECONDS)
        await asyncio.sleep(brief)
        if self.entry.url:
            with suppress(TimeoutError):
                await within(seconds - brief, self._hurry.wait())
        else:
            await asyncio.sleep(seconds - brief)
        return True

    async def _live(self) -> None:
        """Connect, and hold the connection until it breaks (which raises) or is idle."""
        connection = await self._connect()
        lister = Lister(connection, self._caller, self.listing, self._listing_changed)
        # Listening comes before listing, so that no change falls between the two.
        durable = partial(
            keep_listening, connection, is_open=lambda: not connection.link.ended.done()
        )
        emit, checking = partial(self._hear, connection, lister), Background()
        standing = Subscription(
            durable,
            Call(methods.LISTEN, ALL_CHANGES.as_params(), self._caller, None, emit, "debug"),
        )
        try:
            with suppress(MCPError, TimeoutError):
                await within(_ACKNOWLEDGE_SECONDS, standing.accepted())
            lister.refresh()
            await asyncio.wait(lister.reading, timeout=_SLOW_LIST_SECONDS)
            if not connection.link.ended.done():
                self._connection, self._lister, self.failure = connection, lister, None
                self.revision, self.discovery = connection.revision.name, connection.discovery
                self.transport = "sse" if connection.link.channel.predates_stateless else "http"
                self._unconfirmed, self.health.failures_in_a_row = False, 0
                self._take_listing(lister.listing)
                self._enter("ready")
            checking.spawn(self._keep_checking(connection))
            await self._until_idle(connection)
            self._let_go()
            self._enter("idle")
        finally:
            if self._connection is connection:
                self._connection = None
            if self._lister is lister:
                self._lister = None
            await asyncio.gather(
                checking.close(), standing.close(), lister.close(), self._retire(connection)
            )

    async def _keep_checking(self, connection: Connection) -> None:
        """A check is no use of the server, so it keeps none from going idle."""
        silence = Silence(connection)
        while True:
            await self.health.probe(connection, self.entry.health_interval)
            if not self.health.failures_in_a_row:
                silence = Silence(connection)
            elif silence.count_miss() >= _MISSED_CHECKS:
                break
            await asyncio.sleep(self.entry.health_interval)
        reason = f"{self.key} failed {_MISSED_CHECKS} health checks in a row, so it is restarted."
        connection.link.closed(ConnectionFailed(reason))

    async def _retire(self, connection: Connection) -> None:
        cause, self._stop_cause = self._stop_cause or "the hub stopped", ""
        deadline, self._drain_seconds = time.monotonic() + self._drain_seconds, 0
        try:
            while connection.busy and time.monotonic() < deadline:
                await asyncio.wait([connection.link.ended], timeout=_DRAIN_POLL_SECONDS)
        finally:
            if connection.busy:
                reason = f"{self.key} was stopped because {cause}."
                connection.link.closed(
                    ConnectionFailed(f"{reason} The call may have had its effect.")
                )
            await connection.close()

    async def _until_idle(self, connection: Connection) -> None:
        ended = connection.link.ended
        while not ended.done():
            in_use = self._watchers or self._gate.inside or connection.busy
            # Without its tools nobody would ever start it again, so it stays until it lists them.
            if in_use or self.entry.keep_alive or methods.TOOLS in self.list_errors:
                self.keep_for(self.entry.idle_timeout)
            remaining = self._needed_until - time.monotonic()
            if remaining <= 0:
                return
            await asyncio.wait([ended], timeout=min(remaining, _IDLE_GLANCE_SECONDS))
        raise ended.result()

    def _listing_changed(self, lister: Lister) -> None:
        if lister is self._lister:  # A first listing is taken whole, once the server is ready.
            self._take_listing(lister.listing)

    def _take_listing(self, listing: Listing) -> None:
        changed, self.listing = listing != self.listing, listing
        self._observer.listing_read(self, changed=changed)

    def _hear(self, connection: Connection, lister: Lister, method: str, params: Fields) -> None:
        if method in methods.CHANGE_FILTERS:
            lister.refresh(method)
        else:
            self._observer.said(self, connection.link.served, method, params)

    async def watch(self, call: Call) -> Result:
        """A listen call that keeps the server running, and outlives its restarts."""

        async def listen_once(attempt: Call) -> Outcome:
            connection = await self._connected(attempt.caller)
            connection.link.note_caller(attempt.caller.principal)  # Its output may name the URIs.
            return await connection(attempt)

        self.used = True
        self._watchers += 1
        try:
            return await keep_listening(listen_once, call, lambda: not self._closed)
        finally:
            self._watchers -= 1
