"""The exception tree, and the JSON-RPC codes that it travels under."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from mcpyard.wire.methods import TASKS_EXTENSION
from mcpyard.wire.text import well_formed

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022


class MCPError(Exception):
    """The root of every error that mcpyard raises. In a handler, it becomes a JSON-RPC error."""

    def __init__(self, message: str, code: int = INTERNAL_ERROR, data: Any = None) -> None:
        message = well_formed(str(message))  # It may quote a path that is no text.
        super().__init__(message)
        self.message = message
        self.code = code
        self.data = data


class ToolError(MCPError):
    """A tool failed in a way that the model should read. It travels as a result with `isError`."""


class ResourceNotFound(MCPError):
    """No resource has this URI."""

    def __init__(self, uri: str, message: str | None = None, data: Any = None) -> None:
        super().__init__(
            message or f"Resource not found: {uri}", INVALID_PARAMS, data or {"uri": uri}
        )
        self.uri = uri


class ConnectionFailed(MCPError):
    """The server could not be reached, or went away.

    `sent` is false only when the request is known not to have reached the server.
    """

    def __init__(self, message: str, *, sent: bool = True) -> None:
        super().__init__(message)
        self.sent = sent


class CallTimeout(MCPError):
    """The server gave neither an answer nor progress in time. The call was cancelled."""


class ConfigError(MCPError):
    """A configuration cannot be used. The message names the file, the server and the key."""


def unknown_method(method: str) -> MCPError:
    return MCPError(f"Method not found: {method}", METHOD_NOT_FOUND)


def missing_capability(required: dict[str, Any], purpose: str) -> MCPError:
    return MCPError(
        f"This request needs a client that supports {purpose}.",
        MISSING_CAPABILITY,
        {"requiredCapabilities": required},
    )


def unknown_name(kind: str, name: str, known: Iterable[str]) -> MCPError:
    """The message offers what was probably meant, since a model will read it."""
    from difflib import get_close_matches

    name, known = name[:200], list(islice(known, 2000))
    similar = [other for other in known if other.endswith(f"_{name}")][:3]
    similar = similar or get_close_matches(name, known, cutoff=0.7)
    hint = f" Did you mean {' or '.join(similar)}?" if similar else ""
    return MCPError(f"Unknown {kind}: {name}.{hint}", INVALID_PARAMS)


def needs_tasks() -> MCPError:
    return missing_capability({"extensions": {TASKS_EXTENSION: {}}}, "the tasks extension")


def unknown_task() -> MCPError:
    return MCPError("There is no such task. It may have expired.", INVALID_PARAMS)


def unknown_cursor() -> MCPError:
    return MCPError("This cursor is not one of ours. List again without it.", INVALID_PARAMS)
