"""Deleting the oldest records."""

import time
from functools import partial

from mcpyard.config.audit import AuditSettings
from mcpyard.store import audit as rows
from mcpyard.store.database import Database


async def prune(database: Database, settings: AuditSettings) -> None:
    """In short transactions, and in none that writes unless something is due."""
    before = int((time.time() - settings.keep_days * 24 * 3600) * 1e6)
    find = partial(rows.expired, before=before, size=int(settings.max_megabytes * 1e6))
    while (due := await database.read(find)) is not None:
        await database.run(partial(rows.delete, which=due))
