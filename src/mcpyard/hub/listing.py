"""What one server offers, and keeping that up to date."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import replace

from mcpyard.core.background import Background
from mcpyard.core.call import Call, Caller
from mcpyard.core.paging import read_list
from mcpyard.era.outbound.connection import Connection
from mcpyard.wire.errors import METHOD_NOT_FOUND, ConnectionFailed, MCPError
from mcpyard.wire.fields import field
from mcpyard.wire.methods import LISTS, TOOLS, ListKind

log = logging.getLogger("mcpyard")

_LIST_SECONDS = 30.0
_SHORTEST_LIFE = 5.0
_BURST_PAUSE = 0.05


class Listing(Struct, frozen=True):
    capabilities: dict[str, Any] = {}
    instructions: str | None = None
    lists: dict[str, list[Raw]] = {}  # By the key that holds them in a result.

    def items(self, kind: ListKind) -> list[Raw]:
        return self.lists.get(kind.key, [])


class Lister:
    """Reads one connection's lists, each on its own, so that one that hangs holds up no other."""

    def __init__(
        self,
        connection: Connection,
        caller: Caller,
        earlier: Listing | None,
        on_listing: Callable[["Lister"], None],
    ) -> None:
        self._connection = connection
        self._caller = caller
        self._on_listing = on_listing
        capabilities = connection.capabilities
        # Some servers with tools forget to declare them.
        self._kinds = [k for k in LISTS.values() if k is TOOLS or k.capability in capabilities]
        kept = {k.key: earlier.items(k) for k in self._kinds} if earlier else {}
        self.listing = Listing(capabilities, field(connection.discovery, "instructions", str), kept)
        self._reading: dict[ListKind, asyncio.Task[None]] = {}
        self._outdated: set[ListKind] = set()
        self._fresh_until: dict[ListKind, float] = {}
        self._background = Background()

    @property
    def reading(self) -> list[asyncio.Task[None]]:
        return list(self._reading.values())

    def refresh(self, changed: str | None = None) -> None:
        """Read again the lists that this notification is about, or all of them."""
        for kind in LISTS.values():
            if kind.changed == changed or (changed is None and kind in self._kinds):
                self._start(kind)

    def refresh_if_stale(self, kind: ListKind) -> None:
        """For servers that do not promise to announce their changes."""
        if (
            kind not in self._reading
            and self._fresh_until.get(kind, float("inf")) < time.monotonic()
        ):
            self._start(kind)

    def _start(self, kind: ListKind) -> None:
        self._outdated.add(kind)
        if kind not in self._reading:
            self._reading[kind] = self._background.spawn(self._keep_reading(kind))

    async def _keep_reading(self, kind: ListKind) -> None:
        try:
            while True:
                self._outdated.discard(kind)
                await self._read(kind)
                if kind not in self._outdated:
                    return
                await asyncio.sleep(_BURST_PAUSE)
        finally:
            del self._reading[kind]

    async def _read(self, kind: ListKind) -> None:
        name = self._connection.link.name
        call = Call(kind.method, {}, self._caller, timeout=_LIST_SECONDS)
        try:
            whole = await read_list(self._connection, call, name)
        except MCPError as error:
            if error.code != METHOD_NOT_FOUND:
                self._fresh_until[kind] = time.monotonic() + _SHORTEST_LIFE
                if (
                    not isinstance(error, ConnectionFailed)
                    or not self._connection.link.ended.done()
                ):
                    log.warning("%s: its %s cannot be listed. %s", name, kind.key, error.message)
            return
        declared = self.listing.capabilities.get(kind.capability)
        if isinstance(declared, dict) and declared.get("listChanged"):
            self._fresh_until.pop(kind, None)
        else:
            self._fresh_until[kind] = time.monotonic() + max(whole.ttl_ms / 1000, _SHORTEST_LIFE)
        if whole.items != self.listing.items(kind):
            self.listing = replace(self.listing, lists=self.listing.lists | {kind.key: whole.items})
            self._on_listing(self)

    async def close(self) -> None:
        await self._background.close()
