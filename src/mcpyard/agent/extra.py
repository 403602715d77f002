"""Loading what needs the extra `agents`, when it is first used."""

import asyncio
import sys
from importlib import import_module
from typing import Any

from mcpyard.wire.errors import MCPError


async def load(module: str) -> Any:
    """Off the loop, since each of these packages takes about a second."""
    try:
        return await asyncio.to_thread(import_module, module)
    except ModuleNotFoundError as error:
        raise MCPError(
            f"Agents need the package {(error.name or '').partition('.')[0]}, which is part of an "
            f'extra. In mcpyard\'s checkout, run: {sys.executable} -m pip install ".[agents]"'
        ) from None
