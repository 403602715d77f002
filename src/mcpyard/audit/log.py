"""Keeping the audit log of a running hub."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

from mcpyard.audit.admin import Attempt, Change
from mcpyard.audit.refusals import Refusal, Refusals
from mcpyard.audit.retention import prune
from mcpyard.audit.wording import KINDS, Wording
from mcpyard.audit.writer import Writer
from mcpyard.config.home import Home
from mcpyard.config.secrets import known_secrets
from mcpyard.core.background import Background
from mcpyard.core.exchange import Event, Exchange
from mcpyard.hub.hub import Hub
from mcpyard.store.audit import Row
from mcpyard.store.database import Database, StoreError
from mcpyard.wire import methods
from mcpyard.wire.errors import MCPError

_GATHER_SECONDS = 0.06  # With the time to write, it bounds what a killed hub loses.
_MOST_GATHERED = 1000
_PRUNE_SECONDS = 3600
_ALWAYS = frozenset({*KINDS, methods.UPDATE_TASK, methods.CANCEL_TASK})


def _matters(exchange: Exchange) -> bool:
    """Whether it gets a record even if it is not refused."""
    method = exchange.call.method
    return method in _ALWAYS or (
        exchange.forwarded is not None and method not in methods.WITHOUT_EFFECTS
    )


class AuditLog:
    def __init__(self, hub: Hub, home: Home) -> None:
        self._hub = hub
        self._home = home
        # Its own thread and connection, so that it neither waits for the hub's other work nor
        # holds that up.
        self._database = Database(home.database_file)
        self._writer = Writer(self._database)
        self._refusals = Refusals(self._note_refusal)
        self._background = Background()
        self._ended: list[tuple[Row, Any]] = []  # With arguments that are not yet masked.
        self._superseded: list[Row] = []
        self._started: dict[int, Row] = {}  # In strict mode, by the identity of the exchange.
        self._timer: asyncio.TimerHandle | None = None
        self._grown = asyncio.Event()
        self._pruned_at = 0
        self._secrets: set[str] = set()
        self._configure()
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
        attempt = Attempt(change, self._secrets, self._settings)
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
        # A call that is still running may yet give away a secret that has just been replaced.
        before = self._secrets
        self._secrets = known_secrets(config, self._home, self._hub.own_scope.project)
        self._wording = Wording(before | self._secrets, settings.max_argument_bytes)
        with suppress(ValueError):
            checks.remove(self._commit_first)
        if settings.enabled and settings.strict:
            checks.append(self._commit_first)

    async def _reconfigure(self) -> None:
        self._hand_over()
        self._configure()
        self._grown.set()

    def _note_exchange(self, exchange: Exchange) -> None:
        """Keeping the exchange for later would keep its whole request and result alive."""
        started = self._started.pop(id(exchange), None) if self._started else None
        if started:
            self._superseded.append(started)
        elif not ((_matters(exchange) or exchange.verdict == "refused") and self._settings.enabled):
            return
        self._ended.append(self._wording.of_exchange(exchange, exchange.verdict))
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._hand_over)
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
        if not self.fault and id(exchange) not in self._started:
            self._ended.append(first := self._wording.of_exchange(exchange, "started"))
            self._started[id(exchange)] = first[0]
            self._hand_over()
        if not await self._writer.committed():
            raise MCPError("The audit log cannot be written, so the hub forwards nothing.")

    def _hand_over(self, *more: Row) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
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
