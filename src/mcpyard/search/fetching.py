"""Getting a model by name. A child process downloads it, since a thread could not be stopped."""

import asyncio
import os
import sys
from collections.abc import Callable
from pathlib import Path
from subprocess import DEVNULL, PIPE

import msgspec

from mcpyard.wire.errors import MCPError
from mcpyard.wire.types import Progress

TOKENIZER = "tokenizer.json"
WEIGHTS = ("onnx/model_quantized.onnx", "model_quantized.onnx", "onnx/model.onnx", "model.onnx")


class DownloadProgress(msgspec.Struct, omit_defaults=True):
    """One line from the child."""

    progress: Progress | None = None
    folder: str | None = None
    fault: str | None = None


async def fetch_model(name: str, report: Callable[[Progress], None]) -> Path:
    """The folder in Hugging Face's cache. A model that is there costs no request."""
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "mcpyard.search.download", name),
        stdin=DEVNULL,
        stdout=PIPE,
        stderr=DEVNULL,
        env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"},
    )
    assert child.stdout
    news = DownloadProgress()
    try:
        async for line in child.stdout:
            news = msgspec.json.decode(line, type=DownloadProgress)
            if news.progress:
                report(news.progress)
        await child.wait()
    finally:
        if child.returncode is None:
            child.kill()
            await child.wait()
    if news.folder is None:
        fault = news.fault or f"the download ended with code {child.returncode}."
        raise MCPError(f"The model {name} could not be fetched: {fault}")
    return Path(news.folder)
