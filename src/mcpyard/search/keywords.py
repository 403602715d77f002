"""Keyword search on SQLite, which needs neither the `search` extra nor a model."""

import sqlite3
import threading
import weakref
from collections.abc import Sequence

from mcpyard.search.documents import ToolDocument
from mcpyard.search.words import words


class KeywordIndex:
    """Built in memory by its first search. Any thread may search."""

    def __init__(self, documents: Sequence[ToolDocument]) -> None:
        self._documents = documents
        self._database: sqlite3.Connection | None = None
        self._lock = threading.Lock()

    def rank(self, query: str, limit: int) -> list[int]:
        """Positions among the documents, the best first."""
        either = " OR ".join(f'"{word}"' for word in dict.fromkeys(words(query)))
        if not either:
            return []
        with self._lock:
            self._database = self._database or self._build()
            rows = self._database.execute(
                "SELECT rowid FROM tools(?) ORDER BY rank, rowid LIMIT ?", (either, limit)
            )
            return [position for (position,) in rows]

    def _build(self) -> sqlite3.Connection:
        database = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, database.close)
        database.execute(
            "CREATE VIRTUAL TABLE tools USING "
            "fts5(keywords, content='', tokenize='porter unicode61 remove_diacritics 2')"
        )
        with database:
            database.executemany(
                "INSERT INTO tools(rowid, keywords) VALUES (?, ?)",
                enumerate(document.keywords for document in self._documents),
            )
        return database
