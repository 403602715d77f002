"""Finding out whether the database takes writes, which only a write can show."""

import asyncio
import logging
import math
import time

from mcpyard.core.background import Background
from mcpyard.store.clock import begin_writing
from mcpyard.store.database import Database, StoreError

log = logging.getLogger("mcpyard")

_FRESH_SECONDS = 1.0
_WAIT_SECONDS = 0.5  # Less than the second that a balancer usually allows.


class WriteProbe:
    """Anyone may ask, so all who do share one small write a second."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._failure: str | None = None
        self._ended_at = -math.inf
        self._writing: asyncio.Task[None] | None = None
        self._background = Background()

    @property
    def fault(self) -> str | None:
        """As far as is known."""
        return self._database.fault or self._failure

    async def check(self) -> str | None:
        """While the write waits for another process's, the last verdict stands."""
        if self._writing is None and time.monotonic() - self._ended_at > _FRESH_SECONDS:
            self._writing = self._background.spawn(self._write())
        if self._writing:
            await asyncio.wait([self._writing], timeout=_WAIT_SECONDS)
        return self.fault

    async def _write(self) -> None:
        try:
            await self._database.run(begin_writing)
        except StoreError as error:
            if self._failure is None:
                log.error("%s The hub is not ready.", error.message)
            self._failure, self._ended_at = error.message, time.monotonic()
            if self._database.is_shared and self._database.fault:
                self._ended_at = -math.inf  # Nothing was tried, and it may be back at any moment.
        else:
            self._failure, self._ended_at = None, time.monotonic()
        finally:
            self._writing = None

    async def close(self) -> None:
        await self._background.close()
