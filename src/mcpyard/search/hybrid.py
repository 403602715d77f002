"""Search by words and meaning together: one model, and one index over every caller's tools."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from mcpyard.config.home import Home
from mcpyard.config.launch import Launch
from mcpyard.config.model import ServerEntry
from mcpyard.config.search import DEFAULT_MODEL, SearchSettings
from mcpyard.search.documents import ToolDocument, digest
from mcpyard.search.embedding import Embedder, Vectors, normalized
from mcpyard.search.endpoint import RemoteEmbedder
from mcpyard.search.fetching import fetch_model
from mcpyard.search.index import Index, IndexClosed, IndexFolder
from mcpyard.search.ranking import Ranking
from mcpyard.search.shelf import ToolSet
from mcpyard.search.vector_cache import VectorCache
from mcpyard.search.words import words
from mcpyard.wire.errors import ConfigError
from mcpyard.wire.types import Progress

T = TypeVar("T")

_FORMAT = "1"  # Changes whenever the same documents would give another index.
_BATCH = 16  # Tools, of two texts each. Some endpoints take no more than 32 texts.
_LABEL_WEIGHT = 0.5  # In a long description's vector, the name alone would hardly show.


class HybridSearch:
    def __init__(
        self, settings: SearchSettings, home: Home, folder: Path, report: Callable[[Progress], None]
    ) -> None:
        self._settings = settings
        self._home = home
        self._folder = folder
        self._report = report
        self._cache = VectorCache(folder / "vectors.db")
        self._embedder: Embedder | None = None
        self._slot: IndexFolder | None = None
        self._indexes: list[Index] = []  # The newest last. An older one serves until it is ready.
        self._indexed_with = ""
        self._rankings: WeakKeyDictionary[ToolSet, Ranking] = WeakKeyDictionary()
        # All that changes the slot or the index runs here, so closing comes after the rest.
        self._writer = ThreadPoolExecutor(1, "mcpyard-search")
        self._closing = threading.Event()

    @property
    def has_model(self) -> bool:
        return self._embedder is not None

    def covers(self, tool_set: ToolSet) -> bool:
        return tool_set in self._rankings

    def understood(self, query: str) -> float:
        """The share of the query's words that the model can read."""
        assert self._embedder
        count = len(words(query))
        return len(words(self._embedder.readable(query))) / count if count else 1.0

    async def rank(self, tool_set: ToolSet, query: str, limit: int) -> list[int] | None:
        """None if the shelf is no longer covered when its turn comes."""
        assert self._embedder
        embedder, understood = self._embedder, self.understood(query)
        vector = normalized(await embedder.embed_query(embedder.readable(query)))
        ranking = self._rankings.get(tool_set)
        if ranking is None or embedder is not self._embedder:
            return None
        try:
            return await asyncio.to_thread(ranking.best, query, vector, understood, limit)
        except IndexClosed:
            return None
        except RuntimeError:
            self._indexed_with = ""
            await self._write(ranking.index.discard)
            raise

    async def cover(self, tool_sets: list[ToolSet]) -> None:
        """Afterwards these are covered, and perhaps no others. One call at a time."""
        embedder = self._embedder or await _open_embedder(self._settings, self._home, self._report)
        self._embedder = embedder
        wanted = {
            document.key: document for tool_set in tool_sets for document in tool_set.documents
        }
        if (
            self._indexed_with == embedder.identity
            and wanted.keys() <= self._indexes[-1].rows.keys()
        ):
            index = self._indexes[-1]
        else:
            self._indexed_with = ""
            index = await self._index_of([wanted[key] for key in sorted(wanted)], embedder)
        rankings = await self._write(
            lambda: {tool_set: Ranking(index, tool_set) for tool_set in tool_sets}
        )
        self._indexed_with = embedder.identity
        if embedder is self._embedder:
            self._rankings = WeakKeyDictionary(rankings)
        await self._write(lambda: self._close_all_but(index))

    async def drop_model(self) -> None:
        """The next `cover` loads it afresh, since an endpoint may come back with another."""
        embedder, self._embedder = self._embedder, None
        self._rankings.clear()
        if embedder:
            await embedder.close()

    async def close(self) -> None:
        self._closing.set()
        await self.drop_model()
        await self._write(self._release)
        self._writer.shutdown(wait=False)

    async def _index_of(self, documents: list[ToolDocument], embedder: Embedder) -> Index:
        name = digest(_FORMAT, embedder.identity, *(d.key.hex() for d in documents)).hex()
        path = await self._write(self._claim) / name
        with suppress(RuntimeError, ValueError):  # It is not there, or it is damaged.
            return await self._open(lambda: Index(path, documents))
        vectors = await self._vectors(documents, embedder)
        return await self._open(lambda: Index.build(path, documents, vectors, self._closing))

    async def _vectors(self, documents: list[ToolDocument], embedder: Embedder) -> Vectors:
        keys = await self._write(
            lambda: [digest(_FORMAT, embedder.identity, d.summary, d.label) for d in documents]
        )
        known = await self._write(lambda: self._cache.read(keys))
        missing = list(
            {k: d for k, d in zip(keys, documents, strict=True) if k not in known}.items()
        )
        for start in range(0, len(missing), _BATCH):
            self._report(Progress(start, len(missing), "Embedding tools for search"))
            batch = dict(missing[start : start + _BATCH])
            fresh = dict(zip(batch, await _embed(embedder, list(batch.values())), strict=True))
            await self._write(partial(self._cache.write, fresh))
            known |= fresh
        if missing:
            self._report(Progress(len(missing), len(missing), "Embedding tools for search"))
            await self._write(self._cache.trim)
        return await self._write(lambda: np.stack([known[key] for key in keys]))

    async def _write(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._writer, work)

    async def _open(self, opening: Callable[[], Index]) -> Index:
        await self._write(lambda: self._indexes.append(opening()))
        return self._indexes[-1]

    def _claim(self) -> Path:
        self._slot = self._slot or IndexFolder(self._folder)
        return self._slot.folder

    def _close_all_but(self, kept: Index) -> None:
        assert self._slot
        while self._indexes[0] is not kept:
            self._indexes.pop(0).close()
        self._slot.keep_only(kept.path)

    def _release(self) -> None:
        while self._indexes:
            self._indexes.pop().close()
        if self._slot:
            self._slot.release()


async def _embed(embedder: Embedder, documents: list[ToolDocument]) -> Vectors:
    texts = [d.summary for d in documents] + [d.label for d in documents]
    # Endpoints refuse an empty text.
    vectors = normalized(await embedder.embed([embedder.readable(t) or "tool" for t in texts]))
    summaries, labels = np.split(vectors, 2)
    return normalized(summaries + _LABEL_WEIGHT * labels)


async def _open_embedder(
    settings: SearchSettings, home: Home, report: Callable[[Progress], None]
) -> Embedder:
    if fault := settings.contradiction():
        raise ConfigError(f'In "search", {fault}')
    expand, model = _Variables(home), settings.model or DEFAULT_MODEL
    if settings.base_url:
        url, key = expand(settings.base_url, "baseUrl"), expand(settings.api_key or "", "apiKey")
        return await RemoteEmbedder.open(url, expand(model, "model"), key)
    if settings.folder:
        folder = Path(os.path.expanduser(expand(settings.folder, "folder")))  # noqa: ASYNC240
    else:
        folder = await fetch_model(expand(model, "model"), report)
    return await asyncio.to_thread(_load, folder)


def _load(folder: Path) -> Embedder:
    from mcpyard.search.local_model import LocalModel

    return LocalModel(folder.absolute())


class _Variables(Launch):
    """References mean here what they mean in a server's entry."""

    def __init__(self, home: Home) -> None:
        super().__init__(None, "search", ServerEntry(), os.getcwd(), home)
        self.where = 'In "search"'

    def __call__(self, text: str, key: str) -> str:
        return self.expand(text, key).strip()
