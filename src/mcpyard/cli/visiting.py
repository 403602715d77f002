"""Reaching the running hub through its local door."""

import os
from pathlib import Path
from typing import Any

import msgspec

from mcpyard.cli.terminal import NO_DIRECTORY
from mcpyard.config.home import Home
from mcpyard.config.running import running_hub
from mcpyard.transport.front import Streams
from mcpyard.transport.local import ControlRequest, Purpose, open_control
from mcpyard.wire.errors import MCPError


async def visit(
    home: Home, purpose: Purpose, bundle: str | None = None
) -> tuple[bytes, Streams] | None:
    """The hub's reply and the connection, or None if no hub is running."""
    hub = running_hub(home)
    if hub is None:
        return None
    try:
        project = os.getcwdb() if purpose == "join" else None
    except OSError:
        raise MCPError(NO_DIRECTORY) from None
    try:
        reply, reader, writer = await open_control(
            hub.control_port, ControlRequest(hub.secret, purpose, project, bundle)
        )
    except TimeoutError:
        raise MCPError(f"The hub does not answer. End its process, {hub.pid}.") from None
    except OSError:
        return None  # It is on its way out.
    return reply, (reader, writer)


async def command(home: Home, purpose: Purpose) -> Any:
    visited = await visit(home, purpose)
    if visited is None:
        return None
    reply, (_, writer) = visited
    writer.close()
    return msgspec.json.decode(reply)


def served_file(status: dict[str, Any] | None) -> Path | None:
    """The running hub's configuration. None stands for the user's own."""
    return Path(status["config"]) if status and status["config"] else None
