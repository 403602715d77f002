"""The hub: a workspace for each principal and project, over one pool of servers."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from mcpyard.config.home import Home
from mcpyard.config.model import BundleEntry, Config
from mcpyard.config.search import SearchSettings
from mcpyard.core.call import OWNER, Call, Outcome, Question
from mcpyard.core.roots import other_than_roots
from mcpyard.core.sealing import Sealer
from mcpyard.era.inbound.service import Service
from mcpyard.hub.bundles import unknown_bundle
from mcpyard.hub.catalogue import Note
from mcpyard.hub.finding import Searchable, ToolSearch
from mcpyard.hub.fitting.fitter import Fitter
from mcpyard.hub.logins import Logins
from mcpyard.hub.memory import ListingMemory
from mcpyard.hub.pool import INFO, Pool
from mcpyard.hub.recipe import Scope
from mcpyard.hub.recording import Recorder
from mcpyard.hub.router import Router
from mcpyard.hub.searching import Searching
from mcpyard.hub.upstream import Upstream
from mcpyard.hub.view import View
from mcpyard.hub.workspace import Workspace
from mcpyard.store.changes import Changes
from mcpyard.store.database import Database
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import Fields

MAX_WORKSPACES = 256
_MAX_NOTES = 10_000


class _Entrance(Struct):
    """The way in for the callers of one scope and bundle."""

    fitter: Fitter
    searching: Searching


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
        self.service = Service(self, INFO, wants_roots=True, find_bundle=self.bundle)
        self.own_scope = Scope(OWNER.principal, os.getcwd())
        self.workspaces: dict[Scope, Workspace] = {}
        self.database = Database(home.database_file)
        self.changes = Changes(self.database)
        self.recorder = Recorder()
        self.logins = Logins(self.database, self.changes, home)
        self.pool = Pool(
            self.own_scope, ListingMemory(self.database), self.logins, home.era_cache, self
        )
        self.on_reconfigure: list[Callable[[], Awaitable[None]]] = []
        self.sampler: Callable[[str, Call, Question], Awaitable[Fields]] | None = None
        """Answers a sampling request with the model of that name."""
        self._on_state = on_state
        self._on_note = on_note
        self._home = home
        self._open_search = open_search
        self._search: ToolSearch | None = None
        self._entrances: dict[tuple[Scope, str | None], _Entrance] = {}
        self._changing = asyncio.Lock()
        self._reported: set[Note] = set()
        self._sealer = Sealer()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        async with self._changing:
            await self._close_entrances(list(self._entrances))
            await self._close_search()
            await self.pool.close()
            await self.database.close()

    def __call__(self, call: Call) -> Awaitable[Outcome]:
        return self.recorder.record(self._handle, call)

    async def _handle(self, call: Call) -> Outcome:
        caller = call.caller
        identity, project = caller.identity, self.own_scope.project
        if identity.local:
            scope = Scope(identity.principal, identity.project or project, caller.roots)
        else:
            scope, call = Scope(identity.principal, project), _without_roots(call)
        bundle = identity.bundle
        searches = bundle is not None and self.bundle(bundle).search
        entrance = self._entrances.get((scope, bundle)) or await self._enter(scope, bundle)
        return await (entrance.searching if searches else entrance.fitter.route(call))(call)

    def bundle(self, name: str) -> BundleEntry:
        if name not in self.config.settings.bundles:
            raise unknown_bundle(name, self.config)
        return self.config.settings.bundles[name]

    async def view(self, bundle: str | None) -> View:
        """What a client in the hub's own project would be shown."""
        if bundle is not None:
            self.bundle(bundle)
        window = (await self.open(self.own_scope)).window(bundle)
        await window.settle()
        return window.view

    async def searchable(self, bundle: str | None) -> Sequence[Searchable]:
        return (await self.view(bundle)).searchable

    async def bundle_contents(self, bundle: str) -> dict[str, list[str]]:
        return {kind.key: list(offers) for kind, offers in (await self.view(bundle)).offers.items()}

    async def _enter(self, scope: Scope, bundle: str | None) -> _Entrance:
        workspace = await self.open(scope)
        if (scope, bundle) not in self._entrances:
            window = workspace.window(bundle)
            fitter = Fitter(workspace, Router(window, self._sealer, self.recorder))
            self._entrances[scope, bundle] = _Entrance(
                fitter, Searching(window, fitter, self._engine)
            )
        return self._entrances[scope, bundle]

    def _engine(self) -> ToolSearch:
        if self._search is None:
            if self._open_search is None:
                raise MCPError("This hub was put together without a search engine.")
            self._search = self._open_search(self.config.settings.search, self._home)
        return self._search

    async def _close_search(self) -> None:
        search, self._search = self._search, None
        if search:
            await search.close()

    async def _close_entrances(self, keys: list[tuple[Scope, str | None]]) -> None:
        await asyncio.gather(*(self._entrances.pop(key).fitter.close() for key in keys))

    async def open(self, scope: Scope) -> Workspace:
        """Of the scope's servers, those with no stored catalogue start now."""
        async with self._changing:
            if scope not in self.workspaces:
                if len(self.workspaces) >= MAX_WORKSPACES:
                    await self._drop_unused_workspaces()
                upstreams = await self.pool.provide(self.config, scope)
                self.workspaces[scope] = Workspace(self.config, upstreams, self._report)
            return self.workspaces[scope]

    async def reconfigure(self, config: Config) -> None:
        async with self._changing:
            before, self.config = self.config, config
            for scope, workspace in self.workspaces.items():
                workspace.reconfigure(config, await self.pool.provide(config, scope))
            self._release_unused_servers()
            if config.settings.search != before.settings.search:
                await self._close_search()
        for listener in self.on_reconfigure:
            await listener()

    async def _drop_unused_workspaces(self) -> None:
        """Those in which nothing runs go first; failing that, the oldest that nobody is using."""
        unused = {
            scope: any(
                u.state == "ready" and not u.entry.shared for u in workspace.upstreams.values()
            )
            for scope, workspace in self.workspaces.items()
            if not workspace.is_watched and not any(u.calls for u in workspace.upstreams.values())
        }
        for scope in [scope for scope, running in unused.items() if not running] or list(unused)[
            :1
        ]:
            del self.workspaces[scope]
            await self._close_entrances([key for key in self._entrances if key[0] == scope])
        self._release_unused_servers()
        if len(self.workspaces) >= MAX_WORKSPACES:
            raise MCPError(f"{MAX_WORKSPACES} users and projects are active, which is the limit.")

    def _release_unused_servers(self) -> None:
        self.pool.keep_only({u for w in self.workspaces.values() for u in w.upstreams.values()})

    def _users_of(self, upstream: Upstream) -> dict[Scope, Workspace]:
        workspaces = self.workspaces.items()
        return {scope: w for scope, w in workspaces if w.upstreams.get(upstream.key) is upstream}

    def listing_read(self, upstream: Upstream, *, changed: bool) -> None:
        self.pool.remember(upstream)
        if changed:
            for workspace in self._users_of(upstream).values():
                workspace.changed()

    def state_changed(self, upstream: Upstream) -> None:
        self._on_state(upstream)

    def said(self, upstream: Upstream, method: str, params: Fields) -> None:
        users = self._users_of(upstream)
        if len({scope.principal for scope in users}) == 1:  # Otherwise it may be anyone's business.
            for workspace in users.values():
                workspace.relay(upstream.key, method, params)

    def _report(self, note: Note) -> None:
        if note not in self._reported and len(self._reported) < _MAX_NOTES:
            self._reported.add(note)
            self._on_note(note)


def _without_roots(call: Call) -> Call:
    """Roots widen what a server will read, so only the owner's local clients may supply them."""
    if "roots" not in call.caller.capabilities and not call.answers:
        return call
    capabilities = {k: v for k, v in call.caller.capabilities.items() if k != "roots"}
    caller = replace(call.caller, capabilities=capabilities)
    return replace(call, caller=caller, answers=call.answers and other_than_roots(call.answers))
