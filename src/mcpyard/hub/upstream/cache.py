"""Stored listings: what each depends on, and when one can be shown without starting its server."""

import asyncio
import logging
import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from mcpyard.config.launch import Launch
from mcpyard.config.model import Config
from mcpyard.core.background import Background
from mcpyard.hub.keys import InstanceKey, Traits, digest, stable_variables
from mcpyard.hub.upstream.listing import Listing
from mcpyard.store.catalogues import MAX_ROWS, CacheKey, Catalogues, StoredCatalogue, nearest_of
from mcpyard.store.database import Database, StoreError
from mcpyard.transport.dial import Address, Command
from mcpyard.wire.errors import ConfigError
from mcpyard.wire.methods import PROMPTS, RESOURCES, TOOLS

log = logging.getLogger("mcpyard")

_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar")
_PLAIN: list[object] = [Traits().name, Traits().capabilities, True]
_TRUSTED_SECONDS = 7 * 24 * 3600  # `npx` and `uvx` upgrade a server without any setting changing.

Cached = tuple[Listing | None, bool]
"""A listing, and whether the server should be started to confirm it."""


@dataclass(frozen=True)
class LaunchSpec:
    """Two specs of a server are equal if it is launched with the same settings.

    The other fields depend on files that the server itself may create or touch. They say whether a
    stored listing can be trusted, and are never a reason to restart it.
    """

    launch: str  # A digest.
    cache_key: CacheKey = field(compare=False)
    # Of listings that were read for no client in particular. Any is better than none for now.
    general_keys: tuple[CacheKey, ...] = field(compare=False)
    # Then another project's listing says little about this one's.
    uses_project: bool = field(compare=False)
    is_local: bool = field(compare=False)  # A process, which can see its working directory.


def launch_spec(config: Config, key: InstanceKey, launch: Launch) -> LaunchSpec:
    """`key` is that of the instance which lists the server."""
    entry = config.servers[key.server]
    settings: list[object] = [entry.builtin, entry.protocol, entry.sampling, entry.elicitation]
    if entry.builtin == "agents":
        settings.append([(n, a.description, a.url) for n, a in config.settings.agents.items()])
    launched: list[object] = []  # What runs, however the entry spells it.
    listed: list[object] = []  # What its listing depends on.
    further: list[object] = []
    client: list[object] = []  # What a server can tell of its client.
    if key.traits:
        client += key.traits.name, key.traits.capabilities, key.roots is None
    uses_project = False
    try:
        place = None if entry.builtin else launch.unconfined_target().place
        if isinstance(place, Command):
            paths = [os.path.join(place.cwd or "", word) for word in place.argv]
            # With the project's path left out, one project's listing can stand in for another's.
            cwd = place.cwd if os.path.isabs(entry.cwd or "") else entry.cwd
            launched += place.argv, sorted(place.env.items()), place.cwd
            listed += place.argv, sorted(place.env.items()), cwd, _edit_times(paths)
            uses_project = names_files_in(place.cwd or "", place.argv)
            if window := launch.window:
                client.append(_program(place))
                client += stable_variables(window, key.project) if window.server else []
        else:
            listed.append(place)
            if isinstance(place, Address):
                launched.append(replace(place, headers=dict(sorted(place.headers.items()))))
        if entry.oauth is not None:
            further.append(entry.oauth.expanded(launch.expand))
        further.append(launch.roots())
        if (sandbox := launch.sandbox()) is not None:
            further.append(sandbox)
    except ConfigError as error:
        further.append(error.message)
    where = key.principal, ascii((key.project, *(key.roots or ()))), bool(key.roots)
    own, *general = (
        CacheKey(digest(settings + listed + further + told), *where)
        for told in (client, _PLAIN, [])
    )
    return LaunchSpec(
        digest(settings + launched + further),
        own,
        tuple(other for other in general if other != own),
        uses_project,
        bool(entry.command),
    )


def names_files_in(folder: str, words: Iterable[str]) -> bool:
    return any(not os.path.isabs(w) and os.path.exists(os.path.join(folder, w)) for w in words)


def _program(place: Command) -> str:
    """Each project may have its own virtualenv, while each shell has its own link to one Node."""
    path = ((place.inherited or {}) | place.env).get("PATH")
    found = shutil.which(place.argv[0], path=path)
    return os.path.realpath(os.path.dirname(found)) if found else ""


def _edit_times(paths: list[str]) -> list[int]:
    """Someone who edits their own server expects to see its new tools."""
    times = []
    for path in [paths[0], *(path for path in paths[1:] if path.endswith(_SCRIPTS))]:
        with suppress(OSError, ValueError):
            times.append(os.stat(path).st_mtime_ns)
    return times


class ListingCache:
    """Keeps listings between runs. The hub serves on without it, only less lazily."""

    def __init__(self, database: Database) -> None:
        self._catalogues = Catalogues(database)
        self._unwritten: dict[CacheKey, StoredCatalogue] = {}
        self._writer: asyncio.Task[None] | None = None
        self._background = Background()
        self._complaint: str | None = None

    async def find(self, specs: list[LaunchSpec]) -> list[Cached]:
        found = await self._nearest([spec.cache_key for spec in specs])
        found |= await self._nearest(
            [k for s in specs if not found[s.cache_key] for k in s.general_keys]
        )
        return [
            _judge(
                spec, next(filter(None, map(found.get, [spec.cache_key, *spec.general_keys])), None)
            )
            for spec in specs
        ]

    async def _nearest(self, keys: list[CacheKey]) -> dict[CacheKey, StoredCatalogue | None]:
        """It waits for no write, since the hub's lock is held: the unwritten count as stored."""
        unwritten = dict(self._unwritten)
        try:
            found = await self._catalogues.nearest(keys) if keys else []
        except StoreError as error:
            self._complain(error)
            found = [None] * len(keys)
        return {
            key: unwritten.get(key) or nearest_of(key, filter(None, [*unwritten.values(), stored]))
            for key, stored in zip(keys, found, strict=True)
        }

    def keep(self, cache_key: CacheKey, listing: Listing, *, is_doubtful: bool = False) -> None:
        """One that is doubtful is stored as too old to be trusted."""
        stored_at = time.time() - is_doubtful * (_TRUSTED_SECONDS + 1)
        self._unwritten[cache_key] = StoredCatalogue(cache_key, listing.encoded(), stored_at)
        if len(self._unwritten) > MAX_ROWS:
            del self._unwritten[next(iter(self._unwritten))]
        if self._writer is None or self._writer.done():
            self._writer = self._background.spawn(self._write())

    async def flush(self) -> None:
        await self._background.join()

    async def _write(self) -> None:
        while batch := dict(self._unwritten):
            try:
                await self._catalogues.put(list(batch.values()))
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
    if stored.cache_key in spec.general_keys:
        return listing, True
    # It is another project's. Resources and instructions are where a server speaks of that.
    speaks_of_project = (listing.items(RESOURCES).count or listing.instructions) and (
        spec.is_local or spec.cache_key.with_roots
    )
    if speaks_of_project:
        lists = {kind.key: listing.items(kind) for kind in (TOOLS, PROMPTS)}
        return replace(listing, instructions=None, lists=lists), True
    differs = spec.uses_project or replace(stored.cache_key, project="") != replace(
        spec.cache_key, project=""
    )
    return listing, differs or time.time() - stored.stored_at > _TRUSTED_SECONDS
