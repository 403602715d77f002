"""The hub's search engine. Keywords answer at once, and meaning joins in when it is ready."""

import asyncio
import logging
import math
import sqlite3
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from msgspec import Struct

from mcpyard.config.home import Home
from mcpyard.config.sections import SearchSettings
from mcpyard.core.background import Background, backoff
from mcpyard.core.extras import installing
from mcpyard.hub.tool_search import Searchable, SearchResult
from mcpyard.search.keywords import MAX_TOOLS, ToolSet
from mcpyard.wire.errors import MCPError
from mcpyard.wire.text import well_formed
from mcpyard.wire.types import Progress

if TYPE_CHECKING:
    from mcpyard.search.hybrid import HybridSearch

log = logging.getLogger("mcpyard")

_EXTRA = ("zvec", "numpy", "onnxruntime", "tokenizers", "huggingface_hub")
_TURNED_OFF = '"keywordsOnly" is set.'
_NOT_YET = "The embeddings are still being prepared."
_UNREADABLE = "The embedding model does not read this language."
_MAX_TOOL_SETS = 256
_TOOL_SET_SECONDS = 3600
_GRACE_SECONDS = 2  # After a small change to the tools, the index is this close behind.
_MAX_QUERY_CHARACTERS = 2000


class _Held(Struct):
    tools: Sequence[Searchable]  # Kept alive, so that its id stays its own.
    tool_set: asyncio.Task[ToolSet]
    used: float = 0


class SearchEngine:
    """Without `report`, progress is logged."""

    def __init__(
        self,
        settings: SearchSettings,
        home: Home,
        report: Callable[[Progress], None] | None = None,
    ) -> None:
        self._settings = settings
        self._home = home
        self._folder = home.cache / "search"
        self._report = report or _ProgressLog()
        self._held: dict[int, _Held] = {}  # The most recently used last.
        self._background = Background()
        self._hybrid: HybridSearch | None = None
        self._indexing: asyncio.Task[None] | None = None
        self._fault: str | None = None  # Why there is no hybrid search.
        self._failures = 0
        self._retry_at = 0.0
        if settings.keywords_only:
            self._fault, self._retry_at = _TURNED_OFF, math.inf
        elif not all(map(find_spec, _EXTRA)):
            self._fault = f"Search by meaning needs an extra. Run: {installing('search')}"
            self._retry_at = math.inf

    def prepare(self, tools: Sequence[Searchable]) -> None:
        if tools:
            self._hold(tools)

    async def settle(self, tools: Sequence[Searchable]) -> None:
        """Wait until these are indexed, or that has failed."""
        self.prepare(tools)
        await self._wait_for_index(None)

    async def find(self, tools: Sequence[Searchable], query: str, limit: int) -> SearchResult:
        if not tools:
            return SearchResult([], "keyword", "There are no tools to search.")
        query = well_formed(query.strip()[:_MAX_QUERY_CHARACTERS])
        tool_set = await asyncio.shield(self._hold(tools))
        ranked = await self._by_meaning(tool_set, query, limit) if query else "The query is empty."
        if isinstance(ranked, list):
            return SearchResult(tool_set.names(query, ranked, limit), "hybrid")
        by_words = await asyncio.to_thread(tool_set.keywords.rank, query, limit)
        notice = f"Only keywords were matched. {ranked}"
        return SearchResult(tool_set.names(query, by_words, limit), "keyword", notice)

    async def close(self) -> None:
        """Searches that are under way end with keywords."""
        self._retry_at = math.inf
        if self._indexing:
            self._indexing.cancel()
        await self._background.join()
        hybrid, self._hybrid = self._hybrid, None
        if hybrid:
            await hybrid.close()

    async def _by_meaning(self, tool_set: ToolSet, query: str, limit: int) -> list[int] | str:
        """Positions in the tool set, or the reason why there are none."""
        if self._hybrid and self._hybrid.has_model and not self._hybrid.covers(tool_set):
            await self._wait_for_index(max(0, tool_set.created + _GRACE_SECONDS - time.monotonic()))
        hybrid = self._hybrid
        if not (hybrid and hybrid.covers(tool_set)):
            return self._fault or _NOT_YET
        if not hybrid.understood(query):
            return _UNREADABLE
        try:
            ranked = await hybrid.rank(tool_set, query, limit)
        except Exception as error:
            if hybrid.covers(tool_set):  # Otherwise another search has met the fault already.
                await self._fail(error)
            return self._fault or _NOT_YET
        self._failures = 0
        return _NOT_YET if ranked is None else ranked

    def _hold(self, tools: Sequence[Searchable]) -> asyncio.Task[ToolSet]:
        now = time.monotonic()
        held = self._held.pop(id(tools), None)
        held = held or _Held(tools, self._background.spawn(asyncio.to_thread(ToolSet, tools)))
        held.used = now
        count = len(tools) + sum(len(other.tools) for other in self._held.values())
        for key, oldest in list(self._held.items()):
            has_room = count <= MAX_TOOLS and len(self._held) < _MAX_TOOL_SETS
            if has_room and now - oldest.used < _TOOL_SET_SECONDS:
                break
            count -= len(self._held.pop(key).tools)
        self._held[id(tools)] = held
        is_idle = self._indexing is None or self._indexing.done()
        if is_idle and now >= self._retry_at and not self._covers(held):
            self._indexing = self._background.spawn(self._index())
        return held.tool_set

    def _covers(self, held: _Held) -> bool:
        return bool(
            self._hybrid and held.tool_set.done() and self._hybrid.covers(held.tool_set.result())
        )

    async def _wait_for_index(self, seconds: float | None) -> None:
        if self._indexing:
            await asyncio.wait([self._indexing], timeout=seconds)

    async def _index(self) -> None:
        try:
            if self._hybrid is None:
                self._hybrid = await asyncio.to_thread(self._load_hybrid)
            while time.monotonic() >= self._retry_at:
                held = list(self._held.values())
                if all(map(self._covers, held)):
                    self._fault = None
                    return
                await self._hybrid.cover([await asyncio.shield(each.tool_set) for each in held])
        except Exception as error:
            await self._fail(error)

    def _load_hybrid(self) -> "HybridSearch":
        from mcpyard.search.hybrid import HybridSearch

        return HybridSearch(self._settings, self._home, self._folder, self._report)

    async def _fail(self, error: Exception) -> None:
        """A later search tries again."""
        if isinstance(error, MCPError):
            fault = error.message
        elif isinstance(error, ImportError):
            fault = f"The search extra cannot be loaded: {error}"
        else:
            fault = f"The index in {self._folder} cannot be used: {error}"
        if fault != self._fault:
            expected = (MCPError, ImportError, OSError, RuntimeError, sqlite3.Error)
            trace = None if isinstance(error, expected) else error
            log.warning("Tool search has only keywords. %s", fault, exc_info=trace)
        self._fault = fault
        self._failures += 1
        self._retry_at = max(self._retry_at, time.monotonic() + backoff(self._failures, 1, 300))
        if self._hybrid:
            await self._hybrid.drop_model()


class _ProgressLog:
    """The start and the end of each job, and a line every few seconds between them."""

    def __init__(self) -> None:
        self._last = Progress(0)
        self._next_at = 0.0

    def __call__(self, progress: Progress) -> None:
        is_edge = progress.message != self._last.message or progress.progress == progress.total
        if progress != self._last and (is_edge or time.monotonic() >= self._next_at):
            self._last, self._next_at = progress, time.monotonic() + 5
            of_total = f" of {progress.total:g}" if progress.total else ""
            log.info("%s: %g%s", progress.message, progress.progress, of_total)
