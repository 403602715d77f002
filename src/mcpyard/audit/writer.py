"""Writing rows in batches, holding them while the database is away, and owning up to any loss."""

import asyncio
import logging
import time
from collections import deque
from contextlib import suppress

import sqlalchemy as sa
from msgspec import Struct

from mcpyard.audit.wording import RowFormatter
from mcpyard.core.background import backoff
from mcpyard.core.masking import Masker
from mcpyard.store import audit as rows
from mcpyard.store.audit import AuditRow
from mcpyard.store.database import Database, StoreError

log = logging.getLogger("mcpyard")

MAX_WAITING = 100_000
MAX_WAITING_BYTES = 32 * 1024 * 1024
PATIENCE = 5.0  # Seconds that anyone waits for a commit.

_LARGEST_BATCH = 2000
_REMINDER_SECONDS = 60


class _Batch(Struct):
    rows: list[AuditRow]
    superseded: list[AuditRow]
    size: int
    is_closed: bool = False  # It has been tried, and may be in the database as it is.

    def write(self, connection: sa.Connection) -> None:
        rows.append(connection, self.rows)
        rows.remove(connection, self.superseded)


class AuditWriter:
    def __init__(self, database: Database) -> None:
        self.fault: str | None = None
        self.written_bytes = 0
        self._database = database
        self._batches: deque[_Batch] = deque()
        self._rows = self._bytes = self._lost = 0
        self._failed_at = self._complained_at = 0.0
        self._task: asyncio.Task[None] | None = None
        self._waiters: list[tuple[_Batch, asyncio.Future[bool]]] = []

    def add(self, new: list[AuditRow], superseded: list[AuditRow]) -> None:
        """The superseded rows are deleted in the transaction that writes the new ones."""
        size = rows.size_of(new)
        if self._rows + len(new) > MAX_WAITING or self._bytes + size > MAX_WAITING_BYTES:
            self._lost += len(new)
            self._fail(self.fault or "The database does not keep up.")
        else:
            self._queue(new, superseded, size)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._write())

    def _queue(self, new: list[AuditRow], superseded: list[AuditRow], size: int) -> None:
        last = self._batches[-1] if self._batches else None
        if last is None or last.is_closed or len(last.rows) >= _LARGEST_BATCH:
            self._batches.append(last := _Batch([], [], 0))
        last.rows += new
        last.superseded += superseded
        last.size += size
        self._rows += len(new)
        self._bytes += size

    async def committed(self) -> bool:
        """Whether all that was added so far is in the database, or gets there soon."""
        if self.fault or not self._batches:
            return not self.fault
        outcome = asyncio.get_running_loop().create_future()
        self._waiters.append((self._batches[-1], outcome))
        try:
            async with asyncio.timeout(PATIENCE):
                return bool(await outcome)
        except TimeoutError:
            self._fail("The database does not answer.")
            return False

    async def close(self) -> None:
        """Goes on for as long as the database takes records."""
        while self._task and not self._task.done():
            before = self.written_bytes
            await asyncio.wait([self._task], timeout=PATIENCE)
            if self.written_bytes == before:
                self._task.cancel()
                with suppress(asyncio.CancelledError):
                    await self._task
        if lost := self._rows + self._lost:
            log.error("%d audit records are lost. %s", lost, self.fault or "The database is busy.")

    async def _write(self) -> None:
        failures = 0
        while self._batches or self._lost:
            if not self._batches:
                self._recover()
            batch = self._batches[0]
            batch.is_closed = True
            try:
                await self._database.run(batch.write)
            except Exception as error:  # Whatever it is, the fault must show.
                self._fail(error.message if isinstance(error, StoreError) else repr(error))
                failures += 1
                await asyncio.sleep(backoff(failures, longest=1.0))
                continue
            self._batches.popleft()
            self._rows -= len(batch.rows)
            self._bytes -= batch.size
            self.written_bytes += batch.size
            failures = 0
            self._answer(batch)
            if self.fault:
                self._recover()

    def _answer(self, written: _Batch | None) -> None:
        """Those who wait for this batch or, after a failure, everyone."""
        waiters, self._waiters = self._waiters, []
        for batch, outcome in waiters:
            if written is not None and batch is not written:
                self._waiters.append((batch, outcome))
            elif not outcome.done():
                outcome.set_result(written is not None)

    def _fail(self, reason: str) -> None:
        now = time.time()
        if self.fault is None:
            self._failed_at = now
        if self.fault is None or now - self._complained_at > _REMINDER_SECONDS:
            self._complained_at = now
            counts = f"{self._rows} records wait in memory, and {self._lost} are lost."
            log.error("The audit log cannot be written. %s %s", reason, counts)
        self.fault = reason
        self._answer(None)

    def _recover(self) -> None:
        outcome, details = "lost" if self._lost else "delayed", {"lost": self._lost}
        gap = RowFormatter(Masker(), 0).row(
            "gap", "hub", "audit", outcome, self.fault or "", details=details
        )
        gap.duration = max(gap.time - int(self._failed_at * 1e6), 0)
        gap.time -= gap.duration
        log.warning("The audit log is being written again. %d records were lost.", self._lost)
        self.fault, self._lost = None, 0
        self._queue([gap], [], rows.size_of([gap]))
