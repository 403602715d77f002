"""Opening the database, bringing it up to date, and using it off the event loop."""

import asyncio
import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from filelock import FileLock
from sqlalchemy.exc import SQLAlchemyError

from mcpyard.store.tables import metadata
from mcpyard.store.tables.base import clock
from mcpyard.wire.errors import MCPError

T = TypeVar("T")

MIGRATIONS = Path(__file__).with_name("migrations")
_BUSY_SECONDS = 10


class StoreError(MCPError):
    """The database cannot be used."""


def _known_revisions() -> list[str]:
    """Read from the file names, since importing Alembic costs a hub more than all its servers."""
    return sorted(file.name[1:5] for file in MIGRATIONS.glob("versions/v*.py"))


class Database:
    """One thread does all the work, so transactions run in the order that they were asked for."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self._worker = ThreadPoolExecutor(1, "mcpyard-store")
        self._engine: sa.Engine | None = None

    async def run(self, work: Callable[[sa.Connection], T]) -> T:
        """Do the work in one transaction. The first use opens and migrates the database."""
        return await asyncio.wrap_future(self._worker.submit(self._transact, work))

    @classmethod
    def once(cls, file: Path, work: Callable[[sa.Connection], T]) -> T:
        """Open, do the work and close, for a program whose event loop is not running yet."""
        database = cls(file)
        try:
            return database._transact(work)
        finally:
            database._dispose()

    async def close(self) -> None:
        await asyncio.wrap_future(self._worker.submit(self._dispose))
        self._worker.shutdown()

    def _dispose(self) -> None:
        if self._engine:
            self._engine.dispose()

    def _transact(self, work: Callable[[sa.Connection], T]) -> T:
        try:
            self._engine = self._engine or self._open()
            with self._engine.begin() as connection:
                return work(connection)
        except (SQLAlchemyError, OSError, sqlite3.Error) as error:
            cause = getattr(error, "orig", None) or error
            raise StoreError(f"The database {self.file} cannot be used: {cause}.") from None

    def _open(self) -> sa.Engine:
        self.file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        url = sa.URL.create("sqlite", database=str(self.file))
        engine = sa.create_engine(url, connect_args={"timeout": _BUSY_SECONDS})
        sa.event.listen(engine, "connect", _configure)
        sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
        try:
            # Hubs that share a home may start together.
            with FileLock(f"{self.file}.lock", timeout=6 * _BUSY_SECONDS):
                if not self.file.exists():
                    os.close(os.open(self.file, os.O_CREAT | os.O_WRONLY, 0o600))
                with engine.begin() as connection:
                    self._migrate(connection)
        except BaseException:
            engine.dispose()
            raise
        return engine

    def _migrate(self, connection: sa.Connection) -> None:
        known, current = _known_revisions(), None
        if sa.inspect(connection).has_table("alembic_version"):
            current = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
        if current == known[-1]:
            return
        if current is None:
            _create(connection, known[-1])
            return
        if current not in known:
            raise StoreError(f"The database {self.file} is from a newer mcpyard. Upgrade this one.")
        from alembic import command
        from alembic.config import Config

        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        command.upgrade(config, "head")


def _create(connection: sa.Connection, revision: str) -> None:
    """What the migrations would build, which a test checks, without the wait for Alembic."""
    stamp = sa.Column("version_num", sa.String(32), primary_key=True)
    version = sa.Table("alembic_version", sa.MetaData(), stamp)
    version.create(connection, checkfirst=True)
    metadata.create_all(connection)
    connection.execute(version.insert().values(version_num=revision))
    connection.execute(clock.insert().values(id=1, written_at=0))


def _configure(connection: Any, record: object) -> None:
    # The driver would leave changes to tables outside the transaction, and a crash half done.
    connection.isolation_level = None
    connection.execute("PRAGMA journal_mode=WAL")
