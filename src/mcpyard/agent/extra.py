"""Loading what needs the extra `agents`, when it is first used."""

import asyncio
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from mcpyard.core.extras import installing
from mcpyard.wire.errors import MCPError


def require(package: str) -> None:
    """Without importing it."""
    if find_spec(package) is None:
        raise _missing(package)


async def load(module: str) -> Any:
    """Off the loop, since each of these packages takes about a second."""
    try:
        return await asyncio.to_thread(import_module, module)
    except ModuleNotFoundError as error:
        raise _missing((error.name or "").partition(".")[0]) from None


def _missing(package: str) -> MCPError:
    return MCPError(f"Agents need {package}, which is in an extra. Run: {installing('agents')}")
