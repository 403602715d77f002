"""What turns text into vectors, and choosing one from the settings."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from mcpyard.config.home import Home
from mcpyard.config.launch import Launch
from mcpyard.config.model import ServerEntry
from mcpyard.config.search import DEFAULT_MODEL, SearchSettings
from mcpyard.search.fetching import fetch_model
from mcpyard.wire.errors import ConfigError
from mcpyard.wire.types import Progress

Vectors = NDArray[np.float32]


class Embedder(Protocol):
    """Its methods raise MCPError, with a sentence for the user."""

    identity: str  # Vectors compare only with others of the same identity.

    def readable(self, text: str) -> str:
        """Without the scripts that the model is known not to read."""

    async def embed(self, texts: list[str]) -> Vectors:
        """One row for each text."""

    async def embed_query(self, query: str) -> Vectors:
        """One vector, for a caller who is waiting."""

    async def close(self) -> None: ...


def normalized(vectors: Vectors) -> Vectors:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.maximum(lengths, 1e-12), np.float32)


async def open_embedder(
    settings: SearchSettings, home: Home, report: Callable[[Progress], None]
) -> Embedder:
    if fault := settings.contradiction():
        raise ConfigError(f'In "search", {fault}')
    expand, model = _Variables(home), settings.model or DEFAULT_MODEL
    if settings.base_url:
        from mcpyard.search.endpoint import RemoteEmbedder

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
