"""Keeping the audit log of a running hub."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from time import perf_counter
from typing import Any, Self

from mcpyard.audit.admin import Attempt, Change
from mcpyard.audit.refusals import Refusal, Refusals
from mcpyard.audit.retention import prune
from mcpyard.audit.wording import KINDS, Wording
from mcpyard.audit.writer import Writer
from mcpyard.config.home import Home
from mcpyard.core.background import Background
from mcpyard.core.exchange import Event, Exchange
from mcpyard.hub.hub import Hub
from mcpyard.store.audit import Row
from mcpyard.store.database import Database, StoreError
from mcpyard.wire import methods
from mcpyard.wire.errors import MCPError

_GATHER_SECONDS = 0.06  # With the time to write, it bounds what a killed hub loses.
_SLOW_SECONDS = 0.04  # A call that has run for so long is recorded as started.
_MOST_GATHERED = 1000
_PRUNE_SECONDS = 3600
_ALWAYS = frozenset({*KINDS, methods.UPDATE_TASK, methods.CANCEL_TASK})
_PASSIVE = (methods.WITHOUT_EFFECTS | {methods.LISTEN}) - _ALWAYS


def _matters(exchange: Exchange) -> bool:
    """Whether it gets a record even if it is not refused."""
    method = exchange.call.method
    return method in _ALWAYS or (
        exchange.forwarded is not None and method not in methods.WITHOUT_EFFECTS
    )


class AuditLog:
    def __init__(self, hub: Hub, home: Home) -> None:
        self._hub = hub
        # Its own thread and connection, so that it neither waits for the hub's other work nor
        # holds that up.
        self._database = Database(home)
        self._writer = Writer(self._database)
        self._refusals = Refusals(self._note_refusal)
        self._background = Background()
        self._ended: list[tuple[Row, Any]] = []  # With arguments that are not yet masked.
        self._superseded: list[Row] = []
        # Running calls, by the identity of the exchange: those without a record yet, oldest first,
        # and those that are recorded as started.
        self._running: dict[int, Exchange] = {}
        self._started: dict[int, Row] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._grown = asyncio.Event()
        self._pruned_at = 0
        self._configure()
        hub.recorder.on_begin.append(self._note_begin)
        hub.recorder.on_end.append(self._note_exchange)
        hub.recorder.on_event.append(self._note_event)
        hub.on_reconfigure.append(self._reconfigure)

    @property
    def fault(self) -> str | None:
        """Why records are not being written, if they are not."""
        return self._writer.fault and f"The audit log cannot be written. {self._writer.fault}"

    async def __aenter__(self) -> Self:
        self._background.spawn(self._keep_bounded())
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._background.close()
        self._refusals.sum_up()
        self._hand_over()
        await self._writer.close()
        await self._database.close()

    def refused(self, principal: str | None, address: str, path: str, reason: str) -> None:
        """An HTTP request was turned away. It is cheap, and safe to call for each of a flood."""
        if self._settings.enabled:
            self._refusals.add(Refusal(principal or "", address[:64], path[:200], reason[:200]))

    @asynccontextmanager
    async def changing(self, change: Change) -> AsyncIterator[None]:
        """Records what comes of the block. In strict mode it runs only if that can be done."""
        if not self._settings.enabled:
            yield
            return
        attempt = Attempt(change, self._hub.masker, self._settings)
        started = [attempt.started()] if self._settings.strict else []
        failure: BaseException | None = None
        try:
            if started:
                self._hand_over(*started)
                if not await self._writer.committed():
                    raise StoreError(f"Nothing was changed. {self.fault}")
            yield
        except BaseException as error:
            failure = error
            raise
        finally:
            self._hand_over()
            self._writer.add([attempt.ended(failure)], started)
        await self._writer.committed()

    async def flush(self) -> bool:
        """Whether all that has happened so far is now in the database."""
        self._hand_over()
        return await self._writer.committed()

    def _configure(self) -> None:
        config, checks = self._hub.config, self._hub.recorder.before_forwarding
        self._settings = settings = config.settings.audit
        self._wording = Wording(self._hub.masker, settings.max_argument_bytes)
        with suppress(ValueError):
            checks.remove(self._commit_first)
        if settings.enabled and settings.strict:
            checks.append(self._commit_first)

    async def _reconfigure(self) -> None:
        self._hand_over()
        self._configure()
        self._grown.set()

    def _note_begin(self, exchange: Exchange) -> None:
        if exchange.call.method not in _PASSIVE and self._settings.enabled:
            self._running[id(exchange)] = exchange
            if self._timer is None:
                self._schedule(_GATHER_SECONDS)

    def _schedule(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._hand_over)

    def _note_started(self, exchange: Exchange) -> None:
        self._running.pop(id(exchange), None)
        if earlier := self._started.get(id(exchange)):
            self._superseded.append(earlier)
        self._ended.append(first := self._wording.of_exchange(exchange, "started"))
        self._started[id(exchange)] = first[0]

    def _note_slow_calls(self) -> None:
        """A hub that is killed must leave a record of the calls that it had open."""
        now = perf_counter()
        for exchange in list(self._running.values()):
            if (age := now - exchange.tick) < _SLOW_SECONDS:
                self._schedule(_GATHER_SECONDS - max(age - _SLOW_SECONDS / 4, 0))
                return
            self._note_started(exchange)

    def _note_exchange(self, exchange: Exchange) -> None:
        """Keeping the exchange for later would keep its whole request and result alive."""
        self._running.pop(id(exchange), None)
        started = self._started.pop(id(exchange), None) if self._started else None
        if started:
            self._superseded.append(started)
        elif not ((_matters(exchange) or exchange.verdict == "refused") and self._settings.enabled):
            return
        self._ended.append(self._wording.of_exchange(exchange, exchange.verdict))
        if self._timer is None:
            self._schedule(_GATHER_SECONDS)
        elif len(self._ended) >= _MOST_GATHERED:
            self._hand_over()

    def _note_event(self, event: Event) -> None:
        if self._settings.enabled:
            self._hand_over(self._wording.of_event(event))

    def _note_refusal(self, refusal: Refusal, count: int) -> None:
        if refusal.principal or not self.fault:  # Else the room in memory is for real records.
            details = {"address": refusal.address, "count": count}
            who, path, reason = refusal.principal, refusal.path, refusal.reason
            self._hand_over(
                self._wording.row("access", who, path, "refused", reason, details=details)
            )

    async def _commit_first(self, exchange: Exchange) -> None:
        if not _matters(exchange):
            return
        if not self.fault:
            self._note_started(exchange)
            self._hand_over()
        if not await self._writer.committed():
            raise MCPError("The audit log cannot be written, so the hub forwards nothing.")

    def _hand_over(self, *more: Row) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._note_slow_calls()
        ended, self._ended = self._ended, []
        superseded, self._superseded = self._superseded, []
        for row, arguments in ended:
            row.arguments = self._wording.arguments(arguments)
        if ended or more:
            self._writer.add([*(row for row, _ in ended), *more], superseded)
            slack = min(self._settings.max_megabytes / 20, 1) * 1e6
            if self._writer.written_bytes - self._pruned_at > slack:
                self._grown.set()

    async def _keep_bounded(self) -> None:
        while True:
            self._grown.clear()
            self._pruned_at = self._writer.written_bytes
            if self._settings.enabled:
                with suppress(StoreError):  # The next record meets it too, and reports it.
                    await prune(self._database, self._settings)
            with suppress(TimeoutError):
                async with asyncio.timeout(_PRUNE_SECONDS):
                    await self._grown.wait()
