"""The instances of all servers: which callers share one, how it starts, and what is kept for it."""

import asyncio
import hashlib
import logging
import os
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from mcpyard.config.home import Home
from mcpyard.config.launch import Launch
from mcpyard.config.model import Config, ServerEntry
from mcpyard.core.background import Background
from mcpyard.core.call import OWNER, Caller, Identity
from mcpyard.core.masking import Masker
from mcpyard.core.parking import Parking
from mcpyard.era.outbound.connection import ClientOptions, Connection
from mcpyard.hub.upstream.builtins import DirectConnection, system_server
from mcpyard.hub.upstream.health import StderrTails
from mcpyard.hub.upstream.listing import Listing
from mcpyard.hub.upstream.supervisor import Upstream, UpstreamListener
from mcpyard.store.catalogues import MAX_ROWS, CacheKey, Catalogues, StoredCatalogue, nearest_of
from mcpyard.store.changes import ChangeFeed
from mcpyard.store.credentials import LOGINS, Credentials, login_times
from mcpyard.store.database import Database, StoreError
from mcpyard.transport.dial import Address, Command, Destination, Serving, dial
from mcpyard.transport.stdio import DRAIN_SECONDS
from mcpyard.version import VERSION
from mcpyard.wire.errors import ConfigError
from mcpyard.wire.fields import Fields, present
from mcpyard.wire.methods import PROMPTS, RESOURCES, TOOLS

log = logging.getLogger("mcpyard")

INFO = {"name": "mcpyard", "version": VERSION}
RELAYED: Fields = {"sampling": {"tools": {}}, "elicitation": {"form": {}, "url": {}}}
_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar")
_TRUSTED_SECONDS = 7 * 24 * 3600  # `npx` and `uvx` upgrade a server without any setting changing.

Roots = tuple[tuple[str, str | None], ...]
Cached = tuple[Listing | None, bool]
"""A listing, and whether the server should be started to confirm it."""


class WorkspaceKey(Struct, frozen=True):
    """Callers with the same one see the same catalogue."""

    principal: str
    project: str
    roots: Roots = ()


class InstanceKey(Struct, frozen=True):
    """Names one process of a server, or one session with it. See `instance_key`."""

    server: str
    principal: str
    project: str
    roots: Roots = ()


@dataclass(frozen=True)
class LaunchSpec:
    """Two specs of a server are equal if it is launched with the same settings.

    The other fields depend on files that the server itself may create or touch. They say whether a
    stored listing can be trusted, and are never a reason to restart it.
    """

    launch: str  # A digest.
    cache_key: CacheKey = field(compare=False)
    # Then another project's listing says little about this one's.
    uses_project: bool = field(compare=False)
    is_local: bool = field(compare=False)  # A process, which can see its working directory.


def launch_spec(config: Config, key: InstanceKey, launch: Launch) -> LaunchSpec:
    entry = config.servers[key.server]
    settings: list[object] = [entry.builtin, entry.protocol, entry.sampling, entry.elicitation]
    if entry.builtin == "agents":
        settings.append([(n, a.description, a.url) for n, a in config.settings.agents.items()])
    launched: list[object] = []  # What runs, however the entry spells it.
    listed: list[object] = []  # What its listing depends on.
    further: list[object] = []
    uses_project = False
    try:
        place = None if entry.builtin else launch.unconfined_target().place
        if isinstance(place, Command):
            paths = [os.path.join(place.cwd or "", word) for word in place.argv]
            # With the project's path left out, one project's listing can stand in for another's.
            cwd = place.cwd if os.path.isabs(entry.cwd or "") else entry.cwd
            launched += place.argv, sorted(place.env.items()), place.cwd
            listed += place.argv, sorted(place.env.items()), cwd, _edit_times(paths)
            words = zip(place.argv, paths, strict=True)
            uses_project = any(not os.path.isabs(w) and os.path.exists(path) for w, path in words)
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
    where = ascii((key.project, *key.roots))
    cache_key = CacheKey(
        _digest(settings + listed + further), key.principal, where, bool(key.roots)
    )
    return LaunchSpec(
        _digest(settings + launched + further), cache_key, uses_project, bool(entry.command)
    )


def _digest(settings: list[object]) -> str:
    # `ascii`, because a path or a variable may hold bytes that are no text.
    return hashlib.sha256(ascii(settings).encode()).hexdigest()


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


class Logins:
    def __init__(
        self,
        database: Database,
        changes: ChangeFeed,
        home: Home,
        upstreams: Mapping[InstanceKey, Upstream],
    ) -> None:
        """Upstreams start anew when their principal logs in or out, as the tools may differ."""
        self._database = database
        self._home = home
        self._upstreams = upstreams
        self._known: set[tuple[str, str, int | None]] | None = None
        changes.on(LOGINS, self._refresh)

    def authorized(
        self, target: Destination, launch: Launch, entry: ServerEntry, principal: str
    ) -> Destination:
        if not entry.url:
            return target
        from mcpyard.auth.oauth.manager import attached, login_advice, wants_login
        from mcpyard.auth.oauth.options import OAuth, configured

        if not wants_login(target, entry.oauth):
            return target
        storage = _WatchedCredentials(self._database, principal, target.name)
        storage.before_loading = self._begin
        options = configured(OAuth(storage=storage), entry.oauth, launch)
        # Another caller reached a running hub, whose file `mcpyard login` finds by itself.
        is_found = principal != OWNER.principal or launch.source == self._home.config_file
        file = None if is_found else launch.source
        return attached(target, options, partial(login_advice, target.name, principal, file))

    async def _begin(self) -> None:
        """Whatever changes after a token has been read must count as a change."""
        if self._known is None:
            await self._refresh()

    async def _refresh(self) -> None:
        times = await self._database.read(login_times)
        before, self._known = self._known, times
        if before is None:
            return
        # A token that a hub got by itself is no change.
        logins = {login for login in times - before if login[2]} | (before - times)
        changed = {(principal, server) for principal, server, _ in logins}
        for key, upstream in self._upstreams.items():
            if (key.principal, key.server) in changed and upstream.entry.url:
                upstream.relaunch(None, True, DRAIN_SECONDS)


class _WatchedCredentials(Credentials):
    before_loading: Callable[[], Awaitable[None]]

    async def load(self, key: str) -> str | None:
        await self.before_loading()
        return await super().load(key)


def instance_key(
    server: str, entry: ServerEntry, user: WorkspaceKey, owner: WorkspaceKey
) -> InstanceKey:
    """Callers for whom this is equal share a process or a session. No others do."""
    if entry.shared:
        return InstanceKey(server, owner.principal, owner.project)
    roots = () if entry.roots or entry.builtin else user.roots
    return InstanceKey(server, user.principal, user.project, roots)


def relayed_capabilities(entry: ServerEntry) -> Fields:
    """An old server is told these once. What the caller of the moment cannot take is declined."""
    return {name: value for name, value in RELAYED.items() if getattr(entry, name)}


class Pool:
    def __init__(
        self,
        home: Home,
        owner: WorkspaceKey,
        database: Database,
        changes: ChangeFeed,
        masker: Masker,
        builtins: Mapping[str, Serving],
        listener: UpstreamListener,
    ) -> None:
        self.upstreams: dict[InstanceKey, Upstream] = {}
        self.stderr = StderrTails()
        self._specs: dict[Upstream, LaunchSpec] = {}
        self._closing: dict[asyncio.Task[None], str] = {}  # With each server's key.
        self._home = home
        self._owner = owner
        self._masker = masker
        self._builtins = builtins
        self._listener = listener
        self._cache = ListingCache(database)
        self._logins = Logins(database, changes, home, self.upstreams)
        self._background = Background()

    async def provide(
        self, config: Config, user: WorkspaceKey, is_wanted: Callable[[str], bool]
    ) -> dict[str, Upstream]:
        """The user's servers under this configuration. Only those that changed are restarted."""
        keys = [
            instance_key(server, entry, user, self._owner)
            for server, entry in config.enabled.items()
            if is_wanted(server)
        ]
        specs = {key: launch_spec(config, key, self._launch(config, key)) for key in keys}
        changed = {
            key: spec
            for key, spec in specs.items()
            if key not in self.upstreams or self._specs[self.upstreams[key]] != spec
        }
        cached = dict(zip(changed, await self._cache.find([*changed.values()]), strict=True))
        for key in keys:
            entry = config.servers[key.server]
            if key not in self.upstreams:
                caller = Caller(Identity(key.principal), relayed_capabilities(entry))
                self.upstreams[key] = Upstream(key.server, entry, caller, self._listener)
            upstream = self.upstreams[key]
            upstream.configure(entry, partial(self._connect, config, key, upstream.parking))
            if key in cached:
                self._specs[upstream] = specs[key]
                upstream.relaunch(*cached[key], DRAIN_SECONDS)
        return {key.server: self.upstreams[key] for key in keys}

    def instances(self, server: str) -> dict[InstanceKey, Upstream]:
        return {key: upstream for key, upstream in self.upstreams.items() if key.server == server}

    def keep_only(self, wanted: set[Upstream]) -> None:
        for key, upstream in list(self.upstreams.items()):
            if upstream not in wanted:
                del self.upstreams[key], self._specs[upstream]
                upstream.drain(DRAIN_SECONDS, "its configuration changed")
                closing = self._background.spawn(upstream.close())
                self._closing[closing] = upstream.key
                closing.add_done_callback(self._closing.pop)

    def remember(self, upstream: Upstream) -> None:
        if upstream.listing and upstream.listed_in_full and upstream in self._specs:
            self._cache.keep(self._specs[upstream].cache_key, upstream.listing)

    async def close(self) -> None:
        await asyncio.gather(*(upstream.close() for upstream in self.upstreams.values()))
        await self._background.join()
        await self._cache.flush()

    def _launch(self, config: Config, key: InstanceKey) -> Launch:
        entry = config.servers[key.server]
        return Launch(config.path, key.server, entry, key.project, self._home, self._masker)

    async def _connect(self, config: Config, key: InstanceKey, parking: Parking) -> Connection:
        entry, launch = config.servers[key.server], self._launch(config, key)
        if entry.builtin:
            serving = self._builtins.get(entry.builtin) or system_server(key.project)._serving
            launch.target(serving)  # It refuses keys that mean nothing here, such as a sandbox.
            return await DirectConnection.open(key.server, serving)
        target = replace(launch.target(), on_stderr=partial(self.stderr.add, key.server))
        target = self._logins.authorized(target, launch, entry, key.principal)
        roots = launch.roots() or [present(uri=uri, name=name) for uri, name in key.roots]
        if entry.command and (earlier := [t for t, s in self._closing.items() if s == key.server]):
            await asyncio.wait(earlier)
        # An instance that was started only to be listed gives way: it may hold a port or a lock.
        for other, spare in self.instances(key.server).items():
            if other != key and spare.listed_in_full and not spare.used:
                await spare.stop()
        options = ClientOptions(INFO, relayed_capabilities(entry), roots or None, parking)
        return await dial(target, options, self._home.era_cache)
