"""One description of each REST operation, from which both its route and its schema are made."""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct

from mcpyard.hub.hub import Hub
from mcpyard.hub.reloading import Source


class Asked(Struct):
    """A request, with its query and body in the operation's types."""

    hub: Hub
    source: Source
    path: dict[str, str]
    query: Any
    body: Any


Handler = Callable[[Asked], Awaitable[Any]]


class Operation(Struct):
    """The handler's docstring is the summary, and its return type is the answer's."""

    method: str
    path: str
    handler: Handler
    query: type | None
    body: Any


class Problem(Struct, omit_defaults=True):
    """Why a request failed. `field` is the path of the faulty input."""

    error: str
    field: str | None = None


class Operations(list[Operation]):
    def on(
        self, method: str, path: str, *, query: type | None = None, body: Any = None
    ) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            self.append(Operation(method, path, handler, query, body))
            return handler

        return register
