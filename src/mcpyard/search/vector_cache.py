"""Embeddings that are already paid for, by a digest of model and text. Processes share it."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import numpy as np

from mcpyard.search.documents import MAX_TOOLS
from mcpyard.search.embedding import Vectors

T = TypeVar("T")

_MAX_ROWS = 2 * MAX_TOOLS
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, used REAL, vector BLOB);
    CREATE INDEX IF NOT EXISTS by_use ON vectors (used);
"""
_DAY = 24 * 3600


class VectorCache:
    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self, keys: list[bytes]) -> dict[bytes, Vectors]:
        def work(database: sqlite3.Connection) -> dict[bytes, Vectors]:
            now = time.time()
            database.executemany(
                "UPDATE vectors SET used = ? WHERE key = ? AND used < ?",
                ((now, key, now - _DAY) for key in keys),
            )
            select = "SELECT vector FROM vectors WHERE key = ?"
            rows = ((key, database.execute(select, (key,)).fetchone()) for key in keys)
            return {key: np.frombuffer(row[0], np.float32) for key, row in rows if row}

        return self._transact(work)

    def write(self, vectors: dict[bytes, Vectors]) -> None:
        rows = [(key, time.time(), vector.tobytes()) for key, vector in vectors.items()]
        self._transact(lambda db: db.executemany("REPLACE INTO vectors VALUES (?, ?, ?)", rows))

    def trim(self) -> None:
        self._transact(
            lambda database: database.execute(
                "DELETE FROM vectors WHERE rowid IN "
                "(SELECT rowid FROM vectors ORDER BY used DESC LIMIT -1 OFFSET ?)",
                (_MAX_ROWS,),
            )
        )

    def _transact(self, work: Callable[[sqlite3.Connection], T], *, again: bool = True) -> T:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(self._path, timeout=30)) as database, database:
                database.executescript(_SCHEMA)
                return work(database)
        except sqlite3.DatabaseError as error:
            damaged = error.sqlite_errorcode & 0xFF in (
                sqlite3.SQLITE_CORRUPT,
                sqlite3.SQLITE_NOTADB,
            )
            if not (damaged and again):
                raise
        self._path.unlink(missing_ok=True)
        return self._transact(work, again=False)
