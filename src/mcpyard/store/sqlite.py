"""The database as a file in the home."""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from filelock import FileLock

_BUSY_SECONDS = 10
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
_LEAST_FREE_BYTES = 64 * 1024
_KEPT_JOURNAL_BYTES = 16 * 1024 * 1024


class SQLite:
    fault: str | None = None  # A file is never away.
    Error = sqlite3.Error

    def __init__(self, file: Path) -> None:
        self.url = sa.URL.create("sqlite", database=str(file))
        self.name = str(file)
        self._file = file

    def engine(self, *, read_only: bool) -> sa.Engine:
        engine = sa.create_engine(self.url, connect_args={"timeout": _BUSY_SECONDS})
        sa.event.listen(engine, "connect", _configure)
        if read_only:
            sa.event.listen(engine, "connect", lambda raw, _: raw.execute("PRAGMA query_only=ON"))
        sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
        return engine

    @contextmanager
    def alone(self, engine: sa.Engine) -> Iterator[sa.Connection]:
        """A transaction for migrating. Hubs that share a home may start together."""
        self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with opening_lock(self._file):
            if not self._file.exists():
                os.close(os.open(self._file, os.O_CREAT | os.O_WRONLY, 0o600))
            with engine.begin() as connection:
                yield connection
                driver: Any = connection.connection.driver_connection
            if driver.total_changes:  # What a migration has encrypted must leave the file at once.
                driver.execute("PRAGMA wal_checkpoint")

    @contextmanager
    def impatient(self, connection: sa.Connection) -> Iterator[None]:
        """Within it, another writer's lock is waited for only for a moment."""
        connection.exec_driver_sql("PRAGMA busy_timeout=50")
        try:
            yield
        finally:
            connection.exec_driver_sql(f"PRAGMA busy_timeout={_BUSY_SECONDS * 1000}")

    def is_locked_out(self, error: BaseException) -> bool:
        return error_code(error) == sqlite3.SQLITE_BUSY

    def explain(self, error: BaseException) -> str:
        if self.is_locked_out(error):
            return f"{error} by another process. Try again when that has finished writing"
        if error_code(error) in _NO_ROOM and self._is_disk_full():
            return "its disk is full. Make room there"
        is_damaged = error_code(error) in _DAMAGED
        return f"{error}{'. Restore a backup, or move it away to start afresh' * is_damaged}"

    def _is_disk_full(self) -> bool:
        with suppress(OSError):
            return shutil.disk_usage(self._file.parent).free < _LEAST_FREE_BYTES
        return False

    def close(self) -> None:
        pass


def opening_lock(file: Path) -> FileLock:
    """While it is held, no other process of ours opens the database."""
    return FileLock(f"{file}.lock", timeout=6 * _BUSY_SECONDS)


def error_code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _configure(connection: Any, record: object) -> None:
    # The driver would leave changes to tables outside the transaction, and a crash half done.
    connection.isolation_level = None
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute(f"PRAGMA journal_size_limit={_KEPT_JOURNAL_BYTES}")
