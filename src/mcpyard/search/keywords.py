"""What is indexed of a tool, and keyword search on SQLite, which needs no extra and no model."""

import hashlib
import json
import re
import sqlite3
import threading
import time
import unicodedata
import weakref
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct

from mcpyard.hub.tool_search import Searchable
from mcpyard.wire.methods import SEPARATOR
from mcpyard.wire.text import well_formed

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul, where spaces do not mark where a word ends.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7a3"
    "\U00020000-\U0003ffff"
)
UNSPACED = re.compile(f"[{_UNSPACED}]+")
_RUN = re.compile(f"([{_UNSPACED}]+)|([^\\W_{_UNSPACED}]+)")
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_FILLERS = frozenset(
    """a an and are as at be by can for from i in into is it its me my of on or please that the
    this to we with you your""".split()  # noqa: SIM905
)
MAX_TOOLS = 50_000  # Held at once, over all callers.
_KEYWORD_CHARACTERS = 8000
_SUMMARY_CHARACTERS = 1000


def spelled_out(identifier: str) -> str:
    """`getHTTPStatus` and `get_http-status` as the words that they are made of."""
    return " ".join(re.sub(r"[_./-]", " ", _HUMP.sub(" ", identifier)).split())


def words(text: str) -> list[str]:
    """Unspaced text gives each character and each pair, which needs no dictionary."""
    found: list[str] = []
    for unspaced, word in _RUN.findall(unicodedata.normalize("NFKC", text)):
        if unspaced:
            found += [*unspaced, *map(str.__add__, unspaced, unspaced[1:])]
        elif word.islower():
            found.append(word.casefold())
        else:
            parts = _HUMP.split(word)
            found += [part.casefold() for part in ([word, *parts] if parts[1:] else parts)]
    return [word for word in found if word not in _FILLERS]


class ToolDocument(Struct, frozen=True):
    key: bytes  # A digest of the rest.
    keywords: str  # With a space between each two.
    label: str  # The name in plain words.
    summary: str


@lru_cache(MAX_TOOLS)
def document_of(tool: Searchable) -> ToolDocument:
    definition = _object(json.loads(tool.definition.decode(errors="replace")))
    server, label = spelled_out(tool.server), spelled_out(tool.own_name)
    title = _text(definition.get("title") or _object(definition.get("annotations")).get("title"))
    about = " ".join([title, _text(definition.get("description")), *_parameters(definition)])
    about = " ".join(about[:_KEYWORD_CHARACTERS].split())
    # A name says more than any other words, so it counts three times: once as the user renamed it.
    listed_as = spelled_out(tool.name.split(SEPARATOR, 1)[-1])
    keywords = " ".join(words(f"{tool.server} {label} {label} {listed_as} {about}"))
    label = well_formed(label[:_SUMMARY_CHARACTERS])
    summary = well_formed(f"{server} {label}: {about}"[:_SUMMARY_CHARACTERS])
    return ToolDocument(digest(keywords, label, summary), keywords, label, summary)


def digest(*texts: str) -> bytes:
    return hashlib.sha256(json.dumps(texts).encode()).digest()[:16]


def _parameters(definition: dict[str, Any]) -> Iterator[str]:
    for name, schema in _object(_object(definition.get("inputSchema")).get("properties")).items():
        yield spelled_out(name)
        yield _text(_object(schema).get("description"))
        if isinstance(choices := _object(schema).get("enum"), list):
            yield from map(_text, choices)


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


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


class ToolSet:
    def __init__(self, tools: Sequence[Searchable]) -> None:
        self.tools = tools
        self.documents = [document_of(tool) for tool in tools]
        self.keywords = KeywordIndex(self.documents)
        self.created = time.monotonic()
        self._by_name: dict[str, list[int]] = {}
        for position, tool in enumerate(tools):
            for name in {tool.name.casefold(), tool.own_name.casefold()}:
                self._by_name.setdefault(name, []).append(position)

    def names(self, query: str, ranked: list[int], limit: int) -> list[str]:
        """Whoever types a tool's exact name gets that tool first."""
        named = self._by_name.get(query.casefold(), [])
        return [self.tools[position].name for position in dict.fromkeys(named + ranked)][:limit]
