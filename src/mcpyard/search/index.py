"""The Zvec collection, which scores every tool by its words and by its meaning.

A collection is written once and then only read. A Zvec writer locks out every other process, so
each engine claims a folder of its own, which a later engine finds again.
"""

import itertools
import shutil
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np
import zvec
from filelock import FileLock, Timeout

from mcpyard.search.documents import ToolDocument
from mcpyard.search.embedding import Vectors
from mcpyard.wire.errors import MCPError

_BATCH = 200

with suppress(RuntimeError):  # The program around us has set Zvec up already.
    zvec.init(log_level=zvec.LogLevel.FATAL, query_threads=1, optimize_threads=1)


class IndexFolder:
    """The first folder that no living engine has claimed."""

    def __init__(self, parent: Path) -> None:
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for number in itertools.count():
            self.folder = parent / f"index-{number}"
            self._lock = FileLock(parent / f"index-{number}.lock", timeout=0, thread_local=False)
            with suppress(Timeout):
                self._lock.acquire()
                break

    def keep_only(self, kept: Path) -> None:
        for path in self.folder.glob("*"):
            if path != kept:
                shutil.rmtree(path, ignore_errors=True)

    def release(self) -> None:
        self._lock.release()


class IndexClosed(MCPError):
    def __init__(self) -> None:
        super().__init__("A newer index has taken this one's place.")


class Index:
    """Its methods block, and any thread may call them. Zvec's faults are RuntimeError."""

    def __init__(self, path: Path, documents: Sequence[ToolDocument]) -> None:
        self.path = path
        self._lock = threading.Lock()
        collection = zvec.open(str(path), zvec.CollectionOption(read_only=True))
        keys = collection.resolve_internal_ids(list(range(len(documents))))
        self.rows = {bytes.fromhex(key): row for row, key in enumerate(keys) if key}
        if self.rows.keys() != {document.key for document in documents}:
            collection.close()
            raise RuntimeError("The index does not hold the tools that were put in it.")
        self._collection: zvec.Collection | None = collection

    @classmethod
    def build(
        cls, path: Path, documents: Sequence[ToolDocument], vectors: Vectors, stop: threading.Event
    ) -> Self:
        draft = path.with_name("draft")
        for leftover in (draft, path):
            shutil.rmtree(leftover, ignore_errors=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        collection = zvec.create_and_open(str(draft), _schema(vectors.shape[1]))
        try:
            for start in range(0, len(documents), _BATCH):
                if stop.is_set():
                    raise IndexClosed
                part = slice(start, start + _BATCH)
                collection.insert(list(map(_entry, documents[part], vectors[part])))
            collection.optimize()
        finally:
            collection.close()
        return cls(draft.rename(path), documents)

    def scores(self, keywords: str, vector: Vectors) -> tuple[Vectors, Vectors]:
        """BM25 and cosine, by row. Having them all lets each caller rank its own tools exactly."""
        by_words = np.zeros(len(self.rows), np.float32)
        if keywords:
            by_words = self._scores(zvec.Query("keywords", fts=zvec.Fts(match_string=keywords)))
        return by_words, self._scores(zvec.Query("meaning", vector=vector))

    def _scores(self, query: zvec.Query) -> Vectors:
        with self._lock:
            if self._collection is None:
                raise IndexClosed
            rows, found = self._collection.query_internal_ids(
                query, topk=len(self.rows), return_scores=True
            )
        scores = np.zeros(len(self.rows), np.float32)
        scores[rows[rows >= 0]] = found[rows >= 0]
        return scores

    def close(self) -> None:
        with self._lock:
            if self._collection is not None:
                self._collection.close()
            self._collection = None

    def discard(self) -> None:
        self.close()
        shutil.rmtree(self.path, ignore_errors=True)


def _schema(width: int) -> zvec.CollectionSchema:
    stemmed = zvec.FtsIndexParam("whitespace", ["ascii_folding", "stemmer"])
    exact = zvec.FlatIndexParam(zvec.MetricType.IP)
    return zvec.CollectionSchema(
        "tools",
        zvec.FieldSchema("keywords", zvec.DataType.STRING, index_param=stemmed),
        zvec.VectorSchema("meaning", zvec.DataType.VECTOR_FP32, width, index_param=exact),
    )


def _entry(document: ToolDocument, vector: Vectors) -> zvec.Doc:
    return zvec.Doc(
        document.key.hex(),
        vectors={"meaning": vector.tolist()},
        fields={"keywords": document.keywords},
    )
