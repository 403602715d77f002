"""The running servers: one instance for each scope that uses it, or one for all if it is shared."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from mcpyard.config.launch import Launch
from mcpyard.config.model import Config, ServerEntry
from mcpyard.core.background import Background
from mcpyard.core.call import Caller, Identity
from mcpyard.core.masking import Masker
from mcpyard.core.parking import Parking
from mcpyard.era.outbound.connection import Connection, Introduction
from mcpyard.hub.bundles import Bundles, Selection
from mcpyard.hub.guards.questions import relayed_capabilities
from mcpyard.hub.logins import Logins
from mcpyard.hub.memory import ListingMemory
from mcpyard.hub.recipe import Recipe, Scope, recipe_for
from mcpyard.hub.system import system_server
from mcpyard.hub.upstream import Observer, Upstream
from mcpyard.transport.dialing import dial
from mcpyard.transport.memory import Serving
from mcpyard.transport.pipes import DRAIN_SECONDS
from mcpyard.version import VERSION
from mcpyard.wire.fields import present

INFO = {"name": "mcpyard", "version": VERSION}

Place = tuple[Scope, str]  # A scope, and a server's key.


class Pool:
    def __init__(
        self,
        own_scope: Scope,
        memory: ListingMemory,
        logins: Logins,
        era_cache: Path | None,
        observer: Observer,
        masker: Masker,
    ) -> None:
        self.builtins: dict[str, Callable[[Scope], Serving]] = {
            "system": lambda scope: system_server(scope.project)._serving
        }
        self._logins = logins
        self.upstreams: dict[Place, Upstream] = {}
        logins.attend(self.upstreams)
        self._recipes: dict[Upstream, Recipe] = {}
        self._closing: dict[asyncio.Task[None], str] = {}  # With each server's key.
        self._own_scope = own_scope
        self._memory = memory
        self._era_cache = era_cache
        self._observer = observer
        self._masker = masker
        self._background = Background()

    async def provide(self, config: Config, scope: Scope, reach: Bundles) -> dict[str, Upstream]:
        """The scope's servers under this configuration. Only those that changed are restarted."""
        selection = None if reach is None else Selection(reach, config)
        places = {
            key: (self._scope_of(entry, scope), key)
            for key, entry in config.enabled.items()
            if selection is None or selection.may_use(key)
        }
        recipes = {place: recipe_for(config, place[1], place[0]) for place in places.values()}
        news = [
            p
            for p in recipes
            if p not in self.upstreams or self._recipes[self.upstreams[p]] != recipes[p]
        ]
        recalled = dict(
            zip(news, await self._memory.recall([recipes[p] for p in news]), strict=True)
        )
        for key, place in places.items():
            entry = config.servers[key]
            if place not in self.upstreams:
                caller = Caller(Identity(place[0].principal), relayed_capabilities(entry))
                self.upstreams[place] = Upstream(key, entry, caller, self._observer)
            upstream = self.upstreams[place]
            upstream.configure(entry, partial(self._connect, config, place, upstream.parking))
            if place in recalled:
                self._recipes[upstream] = recipes[place]
                upstream.begin_anew(*recalled[place], drain_seconds=DRAIN_SECONDS)
        return {key: self.upstreams[place] for key, place in places.items()}

    def _scope_of(self, entry: ServerEntry, scope: Scope) -> Scope:
        if entry.shared:
            return self._own_scope
        return replace(scope, roots=()) if entry.roots or entry.builtin else scope

    def keep_only(self, wanted: set[Upstream]) -> None:
        for place, upstream in list(self.upstreams.items()):
            if upstream not in wanted:
                del self.upstreams[place], self._recipes[upstream]
                closing = self._background.spawn(upstream.close(DRAIN_SECONDS))
                self._closing[closing] = upstream.key
                closing.add_done_callback(self._closing.pop)

    def remember(self, upstream: Upstream) -> None:
        if upstream.listing and upstream.listed_in_full and upstream in self._recipes:
            self._memory.keep(self._recipes[upstream].shelf, upstream.listing)

    async def close(self) -> None:
        await asyncio.gather(*(upstream.close() for upstream in self.upstreams.values()))
        await self._background.join()
        await self._memory.flush()

    async def _connect(self, config: Config, place: Place, parking: Parking) -> Connection:
        scope, key = place
        entry = config.servers[key]
        launch = Launch(config.path, key, entry, scope.project, self._masker)
        builtin = self.builtins.get(entry.builtin or "")
        target = launch.target(builtin(scope) if builtin else None)
        target = self._logins.authorized(target, launch, entry, scope.principal)
        roots = launch.roots() or [present(uri=uri, name=name) for uri, name in scope.roots]
        if entry.command and (earlier := [task for task, k in self._closing.items() if k == key]):
            await asyncio.wait(earlier)
        # An instance that was started only to be listed gives way: it may hold a port or a lock.
        for other, spare in list(self.upstreams.items()):
            unneeded = spare.state == "ready" and spare.listed_in_full and not spare.used
            if other[1] == key and other != place and unneeded:
                await spare.stop()
        return await dial(
            target,
            Introduction(INFO, relayed_capabilities(entry), roots or None, parking),
            self._era_cache,
        )
