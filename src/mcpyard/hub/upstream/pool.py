"""The instances of all servers, and which callers share one."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial

from msgspec.structs import replace

from mcpyard.config.home import Home
from mcpyard.config.launch import Launch
from mcpyard.config.model import Config, ServerEntry
from mcpyard.core.background import Background
from mcpyard.core.caller import Caller, Identity
from mcpyard.core.masking import Masker
from mcpyard.core.parking import Parking
from mcpyard.era.outbound.connection import ClientOptions, Connection
from mcpyard.hub.upstream.builtins import DirectConnection, system_server
from mcpyard.hub.upstream.cache import ListingCache
from mcpyard.hub.upstream.launch import InstanceKey, LaunchSpec, WorkspaceKey, launch_spec
from mcpyard.hub.upstream.logins import Logins
from mcpyard.hub.upstream.stderr import StderrTails
from mcpyard.hub.upstream.supervisor import Upstream, UpstreamListener
from mcpyard.store.changes import ChangeFeed
from mcpyard.store.database import Database
from mcpyard.transport.dialing import dial
from mcpyard.transport.memory import Serving
from mcpyard.transport.pipes import DRAIN_SECONDS
from mcpyard.version import VERSION
from mcpyard.wire.fields import Fields, present

INFO = {"name": "mcpyard", "version": VERSION}
RELAYED: Fields = {"sampling": {"tools": {}}, "elicitation": {"form": {}, "url": {}}}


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
        news = {
            key: spec
            for key, spec in specs.items()
            if key not in self.upstreams or self._specs[self.upstreams[key]] != spec
        }
        cached = dict(zip(news, await self._cache.find([*news.values()]), strict=True))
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
