"""The hub: a workspace for each principal and project, over one pool of servers."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from mcpyard.config.home import Home
from mcpyard.config.model import BundleEntry, Config
from mcpyard.config.search import SearchSettings
from mcpyard.config.secrets import learn_secrets
from mcpyard.core.call import OWNER, Call, Identity, Outcome
from mcpyard.core.masking import Masker
from mcpyard.core.roots import other_than_roots
from mcpyard.core.sealing import Sealer
from mcpyard.core.stamps import new_stamp
from mcpyard.era.inbound.service import Service
from mcpyard.hub.bundles import Bundles, unknown_bundle
from mcpyard.hub.catalogue import Note
from mcpyard.hub.finding import Searchable, ToolSearch
from mcpyard.hub.fitting.fitter import Fitter
from mcpyard.hub.guards.approving import Approving
from mcpyard.hub.guards.guards import Guards
from mcpyard.hub.guards.pins import Pins
from mcpyard.hub.guards.questions import Sampler
from mcpyard.hub.logins import Logins
from mcpyard.hub.memory import ListingMemory
from mcpyard.hub.pool import INFO, Pool
from mcpyard.hub.recipe import Scope
from mcpyard.hub.recording import Recorder
from mcpyard.hub.router import Router
from mcpyard.hub.searching import Searching
from mcpyard.hub.upstream import Upstream
from mcpyard.hub.view import View
from mcpyard.hub.workspace import Window, Workspace
from mcpyard.store.approvals import withdraw_all
from mcpyard.store.changes import Changes
from mcpyard.store.database import Database, StoreError
from mcpyard.store.keys import shared_key
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import Fields

MAX_WORKSPACES = 256
_MAX_NOTES = 10_000


class _Entrance(Struct):
    """The way in for the callers of one scope and set of bundles."""

    window: Window
    fitter: Fitter
    searching: Searching
    has_bundles: bool

    def lead(self, call: Call) -> Awaitable[Outcome]:
        selection = self.window.view.selection if self.has_bundles else None
        searches = selection and selection.searches
        return (self.searching if searches else self.fitter.route(call))(call)


class Hub:
    def __init__(
        self,
        config: Config,
        home: Home,
        on_state: Callable[[Upstream], None] = lambda upstream: None,
        on_note: Callable[[Note], None] = lambda note: None,
        open_search: Callable[[SearchSettings, Home], ToolSearch] | None = None,
    ) -> None:
        self.config = config
        self.service = Service(self, INFO, wants_roots=True)
        self.own_scope = Scope(OWNER.principal, os.getcwd())
        self.workspaces: dict[Scope, Workspace] = {}
        self.database = Database(home)
        self.stamp = self.service.stamp = new_stamp() if self.database.is_shared else ""
        self.changes = Changes(self.database)
        self.masker = Masker()
        self.recorder = Recorder(self.masker)
        self.logins = Logins(self.database, self.changes, home)
        self.pool = Pool(
            self.own_scope,
            ListingMemory(self.database),
            self.logins,
            home.era_cache,
            self,
            self.masker,
        )
        self.on_reconfigure: list[Callable[[], Awaitable[None]]] = []
        self.sampler: Sampler | None = None
        self._pins = Pins(
            self.database, self.changes, self.recorder, lambda: self.config, self._changed
        )
        approving = Approving(self.database, self.changes, self.recorder, self.masker)
        self._guards = Guards(self.recorder, approving, lambda: self.sampler, self.stamp)
        self._on_state = on_state
        self._on_note = on_note
        self._home = home
        self._open_search = open_search
        self._search: ToolSearch | None = None
        self._entrances: dict[tuple[Scope, Bundles], _Entrance] = {}
        self._changing = asyncio.Lock()
        self._reported: set[Note] = set()

    async def __aenter__(self) -> Self:
        learn_secrets(self.masker, self.config, self._home, self.own_scope.project)
        for log in _logs():
            log.addFilter(self.masker)
        try:
            await self._load_key()
        except StoreError:  # Until the database is back, seals are good only in this process.
            self.changes.on("keys", self._load_key)
        return self

    async def _load_key(self) -> None:
        self._guards.sealer = Sealer(await self.database.run(partial(shared_key, name="sealing")))

    @property
    def sealer(self) -> Sealer:
        return self._guards.sealer

    async def __aexit__(self, *exc_info: object) -> None:
        async with self._changing:
            await self._close_entrances(list(self._entrances))
            await self._close_search()
            await self.pool.close()
            await self._pins.close()
            await self.database.close()
        for log in _logs():
            log.removeFilter(self.masker)

    def __call__(self, call: Call) -> Awaitable[Outcome]:
        return self.recorder.record(self._handle, call)

    def _handle(self, call: Call) -> Awaitable[Outcome]:
        caller = call.caller
        identity, project = caller.identity, self.own_scope.project
        if identity.local:
            scope = Scope(identity.principal, identity.project or project, caller.roots)
        else:
            scope, call = Scope(identity.principal, project), _without_roots(call)
        bundles = identity.granted if identity.bundle is None else self._chosen(identity)
        entrance = self._entrances.get((scope, bundles))
        return entrance.lead(call) if entrance else self._handle_first(scope, bundles, call)

    async def _handle_first(self, scope: Scope, bundles: Bundles, call: Call) -> Outcome:
        return await (await self._enter(scope, bundles)).lead(call)

    def _chosen(self, identity: Identity) -> Bundles:
        name, defined = identity.bundle or "", self.config.settings.bundles.keys()
        usable = defined if identity.granted is None else defined & identity.granted
        if name not in usable:
            raise unknown_bundle(name, sorted(usable))
        return frozenset([name])

    def bundle(self, name: str) -> BundleEntry:
        if name not in self.config.settings.bundles:
            raise unknown_bundle(name, self.config.settings.bundles)
        return self.config.settings.bundles[name]

    async def view(self, bundle: str | None) -> View:
        """What a client in the hub's own project would be shown."""
        bundles = None if bundle is None else self._chosen(replace(OWNER, bundle=bundle))
        window = (await self.open(self.own_scope)).window(bundles)
        await window.settle()
        return window.view

    async def searchable(self, bundle: str | None) -> Sequence[Searchable]:
        return (await self.view(bundle)).searchable

    async def bundle_contents(self, bundle: str) -> dict[str, list[str]]:
        return {kind.key: list(offers) for kind, offers in (await self.view(bundle)).offers.items()}

    async def _enter(self, scope: Scope, bundles: Bundles) -> _Entrance:
        """Others than the owner start no server that lies outside their bundles."""
        workspace = await self.open(scope, None if scope.principal == OWNER.principal else bundles)
        if (scope, bundles) not in self._entrances:
            window = workspace.window(bundles)
            fitter = Fitter(workspace, Router(window, self._guards), self.stamp)
            searching = Searching(window, fitter, self.search_engine)
            self._entrances[scope, bundles] = _Entrance(window, fitter, searching, bool(bundles))
        return self._entrances[scope, bundles]

    def search_engine(self) -> ToolSearch:
        if self._search is None:
            if self._open_search is None:
                raise MCPError("This hub was put together without a search engine.")
            self._search = self._open_search(self.config.settings.search, self._home)
        return self._search

    async def _close_search(self) -> None:
        search, self._search = self._search, None
        if search:
            await search.close()

    async def _close_entrances(self, keys: list[tuple[Scope, Bundles]]) -> None:
        await asyncio.gather(*(self._entrances.pop(key).fitter.close() for key in keys))

    async def open(self, scope: Scope, reach: Bundles = None) -> Workspace:
        """Of the scope's servers, those with no stored catalogue start now."""
        async with self._changing:
            workspace = self.workspaces.get(scope)
            if workspace is None:
                if len(self.workspaces) >= MAX_WORKSPACES:
                    await self._drop_unused_workspaces()
                learn_secrets(self.masker, self.config, self._home, scope.project)
                workspace = Workspace(scope, self.config, self._pins, self._report)
            reach = None if reach is None or workspace.reach is None else reach | workspace.reach
            if reach != workspace.reach:
                workspace.reconfigure(
                    self.config, await self.pool.provide(self.config, scope, reach)
                )
                workspace.reach = reach
            self.workspaces[scope] = workspace
            return workspace

    async def reconfigure(self, config: Config) -> None:
        async with self._changing:
            before, self.config = self.config, config
            for project in {scope.project for scope in (self.own_scope, *self.workspaces)}:
                learn_secrets(self.masker, config, self._home, project)
            for scope, workspace in self.workspaces.items():
                workspace.reconfigure(
                    config, await self.pool.provide(config, scope, workspace.reach)
                )
            self._release_unused_servers()
            if config.settings.search != before.settings.search:
                await self._close_search()
        for listener in self.on_reconfigure:
            await listener()

    async def dismiss(self, principal: str) -> None:
        """Leave nothing of the principal's running, and nothing for a later one of that name."""
        async with self._changing:
            await self._drop([scope for scope in self.workspaces if scope.principal == principal])
        with suppress(StoreError):  # They expire by themselves.
            await self.database.run(partial(withdraw_all, principal=principal))

    async def _drop(self, scopes: list[Scope]) -> None:
        for scope in scopes:
            del self.workspaces[scope]
        await self._close_entrances([key for key in self._entrances if key[0] in scopes])
        self._release_unused_servers()

    async def _drop_unused_workspaces(self) -> None:
        """Those in which nothing runs go first; failing that, the oldest that nobody is using."""
        unused = {
            scope: any(
                u.state == "ready" and not u.entry.shared for u in workspace.upstreams.values()
            )
            for scope, workspace in self.workspaces.items()
            if not (workspace.is_watched or workspace.calls)
        }
        dormant = [scope for scope, running in unused.items() if not running]
        await self._drop(dormant or list(unused)[:1])
        if len(self.workspaces) >= MAX_WORKSPACES:
            raise MCPError(f"{MAX_WORKSPACES} users and projects are active, which is the limit.")

    def _release_unused_servers(self) -> None:
        self.pool.keep_only({u for w in self.workspaces.values() for u in w.upstreams.values()})

    def _users_of(self, upstream: Upstream) -> dict[Scope, Workspace]:
        workspaces = self.workspaces.items()
        return {scope: w for scope, w in workspaces if w.upstreams.get(upstream.key) is upstream}

    def listing_read(self, upstream: Upstream, *, changed: bool) -> None:
        self.pool.remember(upstream)
        self._pins.notice(upstream)
        if changed:
            for workspace in self._users_of(upstream).values():
                workspace.changed()

    def _changed(self) -> None:
        for workspace in self.workspaces.values():
            workspace.changed()

    def state_changed(self, upstream: Upstream) -> None:
        self._on_state(upstream)

    def said(self, upstream: Upstream, served: set[str], method: str, params: Fields) -> None:
        users = self._users_of(upstream)
        if len({scope.principal for scope in users} | served) == 1:
            for workspace in users.values():
                workspace.relay(upstream.key, method, params)

    def _report(self, note: Note) -> None:
        if note not in self._reported and len(self._reported) < _MAX_NOTES:
            self._reported.add(note)
            self._on_note(note)


def _logs() -> list[logging.Filterer]:
    """Ours, and wherever the libraries that we use end up writing."""
    return [logging.getLogger("mcpyard"), *logging.getLogger().handlers]


def _without_roots(call: Call) -> Call:
    """Roots widen what a server will read, so only the owner's local clients may supply them."""
    if "roots" not in call.caller.capabilities and not call.answers:
        return call
    capabilities = {k: v for k, v in call.caller.capabilities.items() if k != "roots"}
    caller = replace(call.caller, capabilities=capabilities)
    return replace(call, caller=caller, answers=call.answers and other_than_roots(call.answers))
