"""Keeping listings between runs. The hub serves on without it, only less lazily."""

import asyncio
import logging
import time

import msgspec

from mcpyard.core.background import Background
from mcpyard.hub.upstream.launch import LaunchSpec
from mcpyard.hub.upstream.listing import Listing
from mcpyard.store.catalogues import MAX_ROWS, CacheKey, Catalogues, StoredCatalogue, nearest_of
from mcpyard.store.database import Database, StoreError
from mcpyard.wire.methods import PROMPTS, RESOURCES, TOOLS

log = logging.getLogger("mcpyard")

_TRUSTED_SECONDS = 7 * 24 * 3600  # `npx` and `uvx` upgrade a server without any setting changing.

Cached = tuple[Listing | None, bool]
"""A listing, and whether the server should be started to confirm it."""


class ListingCache:
    def __init__(self, database: Database) -> None:
        self._catalogues = Catalogues(database)
        self._unwritten: dict[CacheKey, StoredCatalogue] = {}
        self._writer: asyncio.Task[None] | None = None
        self._background = Background()
        self._complaint: str | None = None

    async def find(self, specs: list[LaunchSpec]) -> list[Cached]:
        """It waits for no write, since the hub's lock is held: the unwritten count as stored."""
        if not specs:
            return []
        unwritten = list(self._unwritten.values())
        try:
            found = await self._catalogues.nearest([spec.cache_key for spec in specs])
        except StoreError as error:
            self._complain(error)
            found = [None] * len(specs)
        return [
            _judge(spec, nearest_of(spec.cache_key, filter(None, [*unwritten, stored])))
            for spec, stored in zip(specs, found, strict=True)
        ]

    def keep(self, cache_key: CacheKey, listing: Listing) -> None:
        self._unwritten[cache_key] = StoredCatalogue(cache_key, listing.encoded(), time.time())
        if len(self._unwritten) > MAX_ROWS:
            del self._unwritten[next(iter(self._unwritten))]
        if self._writer is None or self._writer.done():
            self._writer = self._background.spawn(self._write())

    async def flush(self) -> None:
        await self._background.join()

    async def _write(self) -> None:
        while batch := dict(self._unwritten):
            try:
                await self._catalogues.put(
                    {cache_key: new.listing for cache_key, new in batch.items()}
                )
            except StoreError as error:  # They go with the next listing.
                self._complain(error)
                return
            for cache_key, written in batch.items():
                if self._unwritten.get(cache_key) is written:
                    del self._unwritten[cache_key]

    def _complain(self, error: StoreError) -> None:
        if error.message != self._complaint:
            self._complaint = error.message
            log.warning("%s Until it can, every server starts with the hub.", error.message)


def _judge(spec: LaunchSpec, stored: StoredCatalogue | None) -> Cached:
    if stored is None:
        return None, True
    try:
        listing = Listing.decode(stored.listing)
    except msgspec.DecodeError:
        return None, True
    if stored.cache_key == spec.cache_key:
        return listing, time.time() - stored.stored_at > _TRUSTED_SECONDS
    # It is another project's. Resources and instructions are where a server speaks of that.
    speaks_of_project = (listing.items(RESOURCES).count or listing.instructions) and (
        spec.is_local or spec.cache_key.with_roots
    )
    if speaks_of_project:
        lists = {kind.key: listing.items(kind) for kind in (TOOLS, PROMPTS)}
        return Listing(listing.capabilities, None, lists), True
    differs = spec.uses_project or stored.cache_key.with_roots != spec.cache_key.with_roots
    return listing, differs or time.time() - stored.stored_at > _TRUSTED_SECONDS
