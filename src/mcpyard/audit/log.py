"""Keeping the audit log of a running hub."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from time import perf_counter
from typing import Any, Self

from mcpyard.audit.admin import AdminChange, ChangeAttempt
from mcpyard.audit.refusals import RefusalCounter, RefusedRequest
from mcpyard.audit.retention import prune
from mcpyard.audit.wording import KINDS, RowFormatter
from mcpyard.audit.writer import AuditWriter
from mcpyard.config.audit import AuditSettings
from mcpyard.config.home import Home
from mcpyard.core.background import Background
from mcpyard.core.call import Call, Outcome
from mcpyard.core.exchange import Event, Exchange
from mcpyard.core.masking import Masker
from mcpyard.store.audit import AuditRow
from mcpyard.store.database import Database, StoreError
from mcpyard.wire import methods
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import Fields

_GATHER_SECONDS = 0.06  # With the time to write, it bounds what a killed hub loses.
_SLOW_SECONDS = 0.04  # A call that has run for so long is recorded as started.
_MOST_GATHERED = 1000
_PRUNE_SECONDS = 3600
_ALWAYS = frozenset({*KINDS, methods.UPDATE_TASK, methods.CANCEL_TASK})
_PASSIVE = (methods.WITHOUT_EFFECTS | {methods.LISTEN}) - _ALWAYS


def _matters(method: str, *, is_forwarded: bool) -> bool:
    """Whether it gets a record even if it is not refused."""
    return method in _ALWAYS or (is_forwarded and method not in methods.WITHOUT_EFFECTS)


class AuditLog:
    """An `Observer` of the pipeline."""

    def __init__(self, home: Home, masker: Masker, settings: AuditSettings) -> None:
        self._masker = masker
        self._settings = settings
        self._formatter = RowFormatter(masker, settings.max_argument_bytes)
        # Its own thread and connection, so that it neither waits for the hub's other work nor
        # holds that up.
        self._database = Database(home)
        self._writer = AuditWriter(self._database)
        self._refusals = RefusalCounter(self._note_refusal)
        self._background = Background()
        self._ended: list[tuple[AuditRow, Any]] = []  # With arguments that are not yet masked.
        self._superseded: list[AuditRow] = []
        # Running calls, by the identity of the exchange: those without a record yet, oldest first,
        # and those that are recorded as started.
        self._running: dict[int, tuple[Call, Exchange]] = {}
        self._started: dict[int, tuple[Call, AuditRow]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._grown = asyncio.Event()
        self._pruned_at = 0

    @property
    def fault(self) -> str | None:
        """Why records are not being written, if they are not."""
        return self._writer.fault and f"The audit log cannot be written. {self._writer.fault}"

    async def __aenter__(self) -> Self:
        return self

    def keep_bounded(self) -> None:
        """From now on, delete what is past its limits."""
        if not self._background:
            self._background.spawn(self._keep_pruning())

    async def __aexit__(self, *exc_info: object) -> None:
        await self._background.close()
        self._refusals.sum_up()
        self._hand_over()
        await self._writer.close()
        await self._database.close()

    def refused(self, principal: str | None, address: str, path: str, reason: str) -> None:
        """An HTTP request was turned away. It is cheap, and safe to call for each of a flood."""
        if self._settings.enabled:
            self._refusals.add(
                RefusedRequest(principal or "", address[:64], path[:200], reason[:200])
            )

    @asynccontextmanager
    async def changing(self, change: AdminChange) -> AsyncIterator[None]:
        """Records what comes of the block. In strict mode it runs only if that can be done."""
        if not self._settings.enabled:
            yield
            return
        attempt = ChangeAttempt(change, self._masker, self._settings)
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

    def configure(self, settings: AuditSettings) -> None:
        self._hand_over()
        self._settings, self._formatter = (
            settings,
            RowFormatter(self._masker, settings.max_argument_bytes),
        )
        self._grown.set()

    def began(self, call: Call, exchange: Exchange) -> None:
        if call.method not in _PASSIVE and self._settings.enabled:
            self._running[id(exchange)] = call, exchange
            if self._timer is None:
                self._schedule(_GATHER_SECONDS)

    def ended(self, call: Call, exchange: Exchange, outcome: Outcome | MCPError | None) -> None:
        """Keeping the call for later would keep its whole request and result alive."""
        self._running.pop(id(exchange), None)
        matters = _matters(call.method, is_forwarded=exchange.forwarded is not None)
        if self._started and (started := self._started.pop(id(exchange), None)):
            self._superseded.append(started[1])
        elif not ((matters or exchange.verdict == "refused") and self._settings.enabled):
            return
        self._ended.append(self._formatter.of_round(call, exchange, exchange.forwarded, outcome))
        if self._timer is None:
            self._schedule(_GATHER_SECONDS)
        elif len(self._ended) >= _MOST_GATHERED:
            self._hand_over()

    def _schedule(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._hand_over)

    def _note_started(self, exchange: Exchange, forwarded: tuple[str, Fields] | None) -> None:
        if earlier := self._started.get(id(exchange)):
            self._superseded.append(earlier[1])
        call = (earlier or self._running.pop(id(exchange)))[0]
        self._ended.append(first := self._formatter.of_round(call, exchange, forwarded, None))
        self._started[id(exchange)] = call, first[0]

    def _note_slow_calls(self) -> None:
        """A hub that is killed must leave a record of the calls that it had open."""
        now = perf_counter()
        for _, exchange in list(self._running.values()):
            if (age := now - exchange.round_tick) < _SLOW_SECONDS:
                self._schedule(_GATHER_SECONDS - max(age - _SLOW_SECONDS / 4, 0))
                return
            self._note_started(exchange, exchange.forwarded)

    def announce(self, event: Event) -> None:
        if self._settings.enabled:
            self._hand_over(self._formatter.of_event(event))

    def _note_refusal(self, refusal: RefusedRequest, count: int) -> None:
        if refusal.principal or not self.fault:  # Else the room in memory is for real records.
            details = {"address": refusal.address, "count": count}
            who, path, reason = refusal.principal, refusal.path, refusal.reason
            self._hand_over(
                self._formatter.row("access", who, path, "refused", reason, details=details)
            )

    def commit_first(self, call: Call) -> Awaitable[None] | None:
        """In strict mode, what to wait for before the call is forwarded."""
        is_strict = self._settings.enabled and self._settings.strict
        return (
            self._commit(call) if is_strict and _matters(call.method, is_forwarded=True) else None
        )

    async def _commit(self, call: Call) -> None:
        exchange = call.exchange
        assert exchange
        if not self.fault:
            if id(exchange) not in self._started:
                self._running.setdefault(id(exchange), (call, exchange))
            self._note_started(exchange, (call.method, call.params))
            self._hand_over()
        if not await self._writer.committed():
            raise MCPError("The audit log cannot be written, so the hub forwards nothing.")

    def _hand_over(self, *more: AuditRow) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._note_slow_calls()
        ended, self._ended = self._ended, []
        superseded, self._superseded = self._superseded, []
        for row, arguments in ended:
            row.arguments = self._formatter.arguments(arguments)
        if ended or more:
            self._writer.add([*(row for row, _ in ended), *more], superseded)
            slack = min(self._settings.max_megabytes / 20, 1) * 1e6
            if self._writer.written_bytes - self._pruned_at > slack:
                self._grown.set()

    async def _keep_pruning(self) -> None:
        while True:
            self._grown.clear()
            self._pruned_at = self._writer.written_bytes
            if self._settings.enabled:
                with suppress(StoreError):  # The next record meets it too, and reports it.
                    await prune(self._database, self._settings)
            with suppress(TimeoutError):
                async with asyncio.timeout(_PRUNE_SECONDS):
                    await self._grown.wait()
