"""Changes that a server announces, as an async iterator."""

import asyncio
from typing import Literal, Self, cast

from msgspec import Struct

from mcpyard.core.subscriptions import MAX_WATCHED
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import Fields, field
from mcpyard.wire.methods import CHANGE_FILTERS, RESOURCE_UPDATED

ChangeKind = Literal["tools", "prompts", "resources", "resource"]

_MAX_UNREAD = 4 * MAX_WATCHED


class Change(Struct, frozen=True):
    """A list has changed, or with the kind `resource`, the resource at `uri`."""

    kind: ChangeKind
    uri: str | None = None


class ChangeStream:
    """A change that is announced again before it was read is delivered once."""

    def __init__(self) -> None:
        self._unread: dict[Change, None] = {}
        self._stirred = asyncio.Event()
        self._ended = False
        self._error: MCPError | None = None

    def receive(self, method: str, params: Fields) -> None:
        if method == RESOURCE_UPDATED:
            change = Change("resource", field(params, "uri", str))
        elif method in CHANGE_FILTERS:
            change = Change(cast(ChangeKind, method.split("/")[1]))
        else:
            return
        if len(self._unread) < _MAX_UNREAD:
            self._unread[change] = None
            self._stirred.set()

    def end(self, error: MCPError | None) -> None:
        self._ended, self._error = True, error
        self._stirred.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Change:
        while not self._unread:
            if self._ended:
                raise self._error or StopAsyncIteration
            self._stirred.clear()
            await self._stirred.wait()
        change = next(iter(self._unread))
        del self._unread[change]
        return change
