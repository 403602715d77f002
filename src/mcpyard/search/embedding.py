"""What turns text into vectors, and choosing one from the settings."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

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
