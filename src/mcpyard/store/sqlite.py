"""The database as a file in the home."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from filelock import FileLock

_BUSY_SECONDS = 10
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_KEPT_JOURNAL_BYTES = 16 * 1024 * 1024


class SQLite:
    fault: str | None = None  # A file is never away.

    def __init__(self, file: Path) -> None:
        self.url = sa.URL.create("sqlite", database=str(file))
        self.name = str(file)
        self._file = file

    def engine(self) -> sa.Engine:
        engine = sa.create_engine(self.url, connect_args={"timeout": _BUSY_SECONDS})
        sa.event.listen(engine, "connect", _configure)
        sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
        return engine

    @contextmanager
    def alone(self, engine: sa.Engine) -> Iterator[sa.Connection]:
        """A transaction for migrating. Hubs that share a home may start together."""
        self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(f"{self._file}.lock", timeout=6 * _BUSY_SECONDS):
            if not self._file.exists():
                os.close(os.open(self._file, os.O_CREAT | os.O_WRONLY, 0o600))
            with engine.begin() as connection:
                yield connection

    def explain(self, error: BaseException) -> str:
        is_damaged = getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGED
        return f"{error}{'. Restore a backup, or move it away to start afresh' * is_damaged}"

    def close(self) -> None:
        pass


def _configure(connection: Any, record: object) -> None:
    # The driver would leave changes to tables outside the transaction, and a crash half done.
    connection.isolation_level = None
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute(f"PRAGMA journal_size_limit={_KEPT_JOURNAL_BYTES}")
