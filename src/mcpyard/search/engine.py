"""The hub's search engine."""

import asyncio
import sqlite3
from collections.abc import Sequence

from mcpyard.config.home import Home
from mcpyard.config.search import SearchSettings
from mcpyard.hub.finding import Found, Searchable, ToolSearch
from mcpyard.search.words import words


class _Keywords:
    def prepare(self, tools: Sequence[Searchable]) -> None:
        """The index is built for each search."""

    async def find(self, tools: Sequence[Searchable], query: str, limit: int) -> Found:
        return Found(await asyncio.to_thread(_rank, tools, query, limit), "keyword")

    async def close(self) -> None:
        """Nothing is kept open."""


def _rank(tools: Sequence[Searchable], query: str, limit: int) -> list[str]:
    database = sqlite3.connect(":memory:")
    database.execute("CREATE VIRTUAL TABLE tools USING fts5(text, tokenize=porter)")
    texts = (" ".join(words(tool.definition.decode())) for tool in tools)
    database.executemany("INSERT INTO tools(rowid, text) VALUES (?, ?)", enumerate(texts))
    match = " OR ".join(f'"{word}"' for word in words(query)) or '""'
    rows = database.execute("SELECT rowid FROM tools(?) ORDER BY rank LIMIT ?", (match, limit))
    names = [tools[number].name for (number,) in rows]
    database.close()
    return names


def open_search(settings: SearchSettings, home: Home) -> ToolSearch:
    return _Keywords()
