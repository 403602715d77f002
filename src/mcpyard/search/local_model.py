"""A sentence-embedding model in ONNX form, run in this process."""

import asyncio
import hashlib
import os
from pathlib import Path

import numpy as np

from mcpyard.search.embedding import TOKENIZER, WEIGHTS, Vectors
from mcpyard.search.keywords import UNSPACED
from mcpyard.wire.errors import MCPError

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read as the library loads.

import onnxruntime
import tokenizers

_MAX_TOKENS = 128
# English vocabularies hold a few hundred such characters, and multilingual ones ten thousand.
_UNSPACED_VOCABULARY = 2000


class LocalModel:
    def __init__(self, folder: Path) -> None:
        weights = next((folder / name for name in WEIGHTS if (folder / name).is_file()), None)
        if weights is None or not (folder / TOKENIZER).is_file():
            raise MCPError(f"{folder} must hold {TOKENIZER} and one of {', '.join(WEIGHTS)}.")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(folder / TOKENIZER).compile()
            self._session = onnxruntime.InferenceSession(
                weights, _options(), providers=["CPUExecutionProvider"]
            )
            self._inputs = {wanted.name for wanted in self._session.get_inputs()}
            outputs = [output.name for output in self._session.get_outputs()]
            self._output = "sentence_embedding" if "sentence_embedding" in outputs else outputs[0]
            self._vector("tool")
        except Exception as error:  # Neither library has a root for its errors.
            reason = " ".join(str(error).split())[:300]
            raise MCPError(f"The model in {folder} cannot be run: {reason}") from None
        self.identity = _checksum(weights) + _checksum(folder / TOKENIZER)
        unspaced = sum(bool(UNSPACED.search(token)) for token in self._tokenizer.get_vocab())
        # A byte-level vocabulary shows no script at all, yet can spell them all.
        self._reads_unspaced = not 0 < unspaced < _UNSPACED_VOCABULARY

    def readable(self, text: str) -> str:
        """To a model that cannot read it, all Chinese looks alike, and drowns the other words."""
        return text if self._reads_unspaced else " ".join(UNSPACED.sub(" ", text).split())

    async def embed(self, texts: list[str]) -> Vectors:
        # Singly, since a quantized model's result would otherwise depend on the rest of the batch.
        return await asyncio.to_thread(lambda: np.stack([self._vector(text) for text in texts]))

    async def embed_query(self, query: str) -> Vectors:
        return await asyncio.to_thread(self._vector, query)

    async def close(self) -> None:
        """The session goes with its last reference."""

    def _vector(self, text: str) -> Vectors:
        tokens = self._tokenizer.encode(
            text, padding=None, truncation=tokenizers.Truncation(_MAX_TOKENS)
        )
        offered = {
            "input_ids": tokens.ids,
            "attention_mask": tokens.attention_mask,
            "token_type_ids": tokens.type_ids,
        }
        feed = {name: np.array([offered[name]], np.int64) for name in self._inputs & offered.keys()}
        states = np.asarray(self._session.run([self._output], feed)[0][0], np.float32)
        return states.mean(axis=0) if states.ndim == 2 else states


def _options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = min(4, max(1, (os.cpu_count() or 1) // 2))
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 4  # Its faults reach us as exceptions.
    return options


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
