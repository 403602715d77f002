"""Noticing that a tool's definition has changed, and withholding it if its server is pinned."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary, WeakSet

import msgspec
import sqlalchemy as sa
from msgspec import Raw

from mcpyard.config.model import Config
from mcpyard.core.background import Background
from mcpyard.core.exchange import Event
from mcpyard.hub.recording import Recorder
from mcpyard.hub.upstream import Upstream
from mcpyard.store import definitions
from mcpyard.store.changes import Changes
from mcpyard.store.database import Database, StoreError
from mcpyard.store.definitions import DEFINITIONS, Change, canonical, digest_of
from mcpyard.wire.methods import SEPARATOR, TOOLS

log = logging.getLogger("mcpyard")

_RETRY_SECONDS = 2.0


class _Named(msgspec.Struct):
    name: str


class Pins:
    def __init__(
        self,
        database: Database,
        changes: Changes,
        recorder: Recorder,
        config: Callable[[], Config],
        on_change: Callable[[], None],
    ) -> None:
        self._database = database
        self._recorder = recorder
        self._config = config
        self._on_change = on_change
        self._trusted: set[str] = set()
        self._seen: WeakKeyDictionary[Upstream, tuple[bool, list[Raw]]] = WeakKeyDictionary()
        self._due: dict[Upstream, None] = {}
        self._postponed: WeakSet[Upstream] = WeakSet()  # Until the database is back.
        self._retry: asyncio.TimerHandle | None = None
        self._reviewing: asyncio.Task[None] | None = None
        self._background = Background()
        changes.on(DEFINITIONS, self._load)

    def withheld_as(self, key: str, definition: Raw) -> str | None:
        """The id by which to accept it, or None if it is accepted."""
        digest = digest_of(key, canonical(definition))
        return None if digest in self._trusted else digest

    @property
    def is_reviewing(self) -> bool:
        return self._reviewing is not None and not self._reviewing.done()

    def notice(self, upstream: Upstream) -> None:
        tools = upstream.listing.items(TOOLS) if upstream.listing else []
        if tools and self._seen.get(upstream) != (upstream.entry.pin, tools):
            self._due[upstream] = None
            if not self.is_reviewing:
                self._reviewing = self._background.spawn(self._review_all())

    async def settled(self) -> None:
        await self._background.join()

    async def _review_all(self) -> None:
        was_pinned = False
        while self._due:
            upstream = next(iter(self._due))
            del self._due[upstream]
            key, pinned = upstream.key, upstream.entry.pin
            tools = upstream.listing.items(TOOLS) if upstream.listing else []
            try:
                found = await self._database.run(partial(_review, key, tools, pinned))
                if pinned:
                    await self._load()
                    was_pinned = True
            except StoreError as error:
                if pinned and upstream not in self._postponed:
                    log.error("%s The new tools of %s are withheld.", error.message, key)
                self._postpone(upstream)
                continue
            self._postponed.discard(upstream)
            self._seen[upstream] = pinned, tools
            for change in found:
                self._report(change)
        if was_pinned:  # What is still withheld is so for good, and can be reported.
            self._reviewing = None
            self._on_change()

    def _postpone(self, upstream: Upstream) -> None:
        self._postponed.add(upstream)
        if self._retry is None:
            self._retry = asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._try_again)

    def _try_again(self) -> None:
        self._retry = None
        for upstream in list(self._postponed):
            self.notice(upstream)

    async def close(self) -> None:
        await self.settled()
        self._postponed.clear()

    def _report(self, change: Change) -> None:
        subject = change.server + SEPARATOR + change.tool
        details = {"server": change.server, "change": change.id, "diff": change.diff}
        self._recorder.announce(Event("definition", "hub", subject, change.status, details))

    async def _load(self) -> None:
        pinned = [key for key, entry in self._config().enabled.items() if entry.pin]
        if pinned:
            trusted = await self._database.run(partial(definitions.trusted, servers=pinned))
            if trusted != self._trusted:
                self._trusted = trusted
                self._on_change()


def _review(key: str, tools: list[Raw], pinned: bool, connection: sa.Connection) -> list[Change]:
    found = {}
    for tool in tools:
        with suppress(msgspec.DecodeError):  # The catalogue sets it aside, and says why.
            name, definition = msgspec.json.decode(tool, type=_Named).name, canonical(tool)
            found[digest_of(key, definition)] = name, definition
    return definitions.review(connection, key, found, pinned=pinned)
