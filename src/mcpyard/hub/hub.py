"""The hub: a workspace for each principal and project, over one pool of servers."""

import asyncio
import os
from collections.abc import Callable
from typing import Self

from msgspec.structs import replace

from mcpyard.config.home import Home
from mcpyard.config.model import Config
from mcpyard.core.call import OWNER, Call, Outcome
from mcpyard.core.roots import other_than_roots
from mcpyard.core.sealing import Sealer
from mcpyard.era.inbound.service import Service
from mcpyard.hub.catalogue import Note
from mcpyard.hub.fitting.fitter import Fitter
from mcpyard.hub.memory import ListingMemory
from mcpyard.hub.pool import INFO, Pool
from mcpyard.hub.recipe import Scope
from mcpyard.hub.router import Router
from mcpyard.hub.upstream import Upstream
from mcpyard.hub.workspace import Workspace
from mcpyard.store.database import Database
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import Fields
from mcpyard.wire.methods import TOOLS

MAX_WORKSPACES = 256
_MAX_NOTES = 10_000


class Hub:
    def __init__(
        self,
        config: Config,
        home: Home,
        on_state: Callable[[Upstream], None] = lambda upstream: None,
        on_note: Callable[[Note], None] = lambda note: None,
    ) -> None:
        self.config = config
        self.service = Service(self, INFO, wants_roots=True)
        self.own_scope = Scope(OWNER.principal, os.getcwd())
        self.workspaces: dict[Scope, Workspace] = {}
        self._database = Database(home.database_file)
        self.pool = Pool(self.own_scope, ListingMemory(self._database), home.era_cache, self)
        self._on_state = on_state
        self._on_note = on_note
        self._fitters: dict[Scope, Fitter] = {}
        self._changing = asyncio.Lock()
        self._reported: set[Note] = set()
        self._sealer = Sealer()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        async with self._changing:
            await asyncio.gather(*(fitter.close() for fitter in self._fitters.values()))
            await self.pool.close()
            await self._database.close()

    async def __call__(self, call: Call) -> Outcome:
        caller = call.caller
        identity, project = caller.identity, self.own_scope.project
        if identity.local:
            scope = Scope(identity.principal, identity.project or project, caller.roots)
        else:
            scope, call = Scope(identity.principal, project), _without_roots(call)
        if scope not in self._fitters:
            await self.open(scope)
        return await self._fitters[scope].route(call)(call)

    async def open(self, scope: Scope) -> Workspace:
        """Of the scope's servers, those with no stored catalogue start now."""
        async with self._changing:
            if scope not in self.workspaces:
                if len(self.workspaces) >= MAX_WORKSPACES:
                    await self._drop_unused_workspaces()
                upstreams = await self.pool.provide(self.config, scope)
                workspace = self.workspaces[scope] = Workspace(self.config, upstreams, self._report)
                self._fitters[scope] = Fitter(workspace, Router(workspace, self._sealer))
            return self.workspaces[scope]

    async def reconfigure(self, config: Config) -> None:
        async with self._changing:
            before, self.config = self.config, config
            for scope, workspace in self.workspaces.items():
                workspace.reconfigure(config, await self.pool.provide(config, scope))
                if config.settings.clients != before.settings.clients:
                    workspace.broadcast.publish(TOOLS.changed, {})
            self._release_unused_servers()

    async def _drop_unused_workspaces(self) -> None:
        for scope, workspace in list(self.workspaces.items()):
            own = [u for u in workspace.upstreams.values() if not u.entry.shared]
            if not workspace.broadcast and all(u.state in ("idle", "failed") for u in own):
                del self.workspaces[scope]
                await self._fitters.pop(scope).close()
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
                workspace.broadcast.publish(method, params)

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
