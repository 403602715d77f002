"""Telling every hub on a database that something in it has changed."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import sqlalchemy as sa

from mcpyard.config.following import edits
from mcpyard.store.database import Database, StoreError
from mcpyard.store.tables.base import topics

Follower = Callable[[], Awaitable[None]]


def announce(connection: sa.Connection, topic: str) -> None:
    """Takes effect with the transaction, which must have called `begin_writing`."""
    bump = topics.update().filter_by(name=topic).values(revision=topics.c.revision + 1)
    if not connection.execute(bump).rowcount:
        connection.execute(topics.insert().values(name=topic, revision=1))


def _revisions(connection: sa.Connection) -> dict[str, int]:
    return {row.name: row.revision for row in connection.execute(topics.select())}


class Changes:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._followers: list[tuple[str, Follower]] = []
        self._seen: dict[tuple[str, Follower], int] = {}
        self._turn = asyncio.Lock()

    def on(self, topic: str, follower: Follower) -> None:
        """The follower runs at the next catching up, and then after each change to the topic."""
        self._followers.append((topic, follower))

    async def catch_up(self) -> None:
        """Returns once the followers have taken up all that the database now holds."""
        async with self._turn:
            revisions = await self._database.run(_revisions)
            for topic, follower in self._followers:
                revision = revisions.get(topic, 0)
                if self._seen.get((topic, follower)) != revision:
                    await follower()
                    self._seen[topic, follower] = revision

    async def follow(self) -> None:
        """For what a command, or another hub, has written."""
        file = self._database.file
        async for _ in edits([file, Path(f"{file}-wal")], [], settle=False):
            with suppress(StoreError):  # Reported at the start, and by each use of the database.
                await self.catch_up()
