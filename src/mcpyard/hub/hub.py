"""The hub: a workspace for each principal and project, and the pool of servers behind them."""

import asyncio
import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from mcpyard.config.launch import Launch
from mcpyard.config.model import Config
from mcpyard.core.background import Background
from mcpyard.core.call import OWNER, Call, Caller, Identity, Outcome
from mcpyard.core.sealing import Sealer
from mcpyard.era.inbound.service import Service
from mcpyard.era.outbound.connection import Connection, Introduction
from mcpyard.hub.catalogue import Note
from mcpyard.hub.listing import Listing
from mcpyard.hub.router import Router
from mcpyard.hub.system import system_server
from mcpyard.hub.upstream import Upstream
from mcpyard.hub.workspace import Workspace
from mcpyard.transport.dialing import dial
from mcpyard.version import VERSION
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import Fields, present

log = logging.getLogger("mcpyard")

MAX_WORKSPACES = 256
INFO = {"name": "mcpyard", "version": VERSION}
# An old server is told this once. A question that the caller of the moment cannot take is declined.
_RELAYED: Fields = {"sampling": {"tools": {}}, "elicitation": {"form": {}, "url": {}}}
_MAX_NOTES = 10_000


class Scope(Struct, frozen=True):
    """Callers with the same scope share processes; no others do."""

    principal: str
    project: str
    roots: tuple[tuple[str, str | None], ...] = ()


class Hub:
    def __init__(
        self,
        config: Config,
        era_cache: Path | None = None,
        on_state: Callable[[Upstream], None] = lambda upstream: None,
    ) -> None:
        self.config = config
        self.service = Service(self, INFO, wants_roots=True)
        self._era_cache = era_cache
        self._on_state = on_state
        self._own_scope = Scope(OWNER.principal, os.getcwd())
        self._routers: dict[Scope, Router] = {}
        self._listings: dict[tuple[str, str], Listing] = {}  # The latest, by principal and server.
        self._reported: set[Note] = set()
        self._sealer = Sealer()
        self._background = Background()

    async def __aenter__(self) -> Self:
        self._open(self._own_scope)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        upstreams = {
            u for router in self._routers.values() for u in router.workspace.upstreams.values()
        }
        await asyncio.gather(*(upstream.close() for upstream in upstreams))
        await self._background.join()

    async def __call__(self, call: Call) -> Outcome:
        caller = call.caller
        identity = caller.identity
        if identity.local:
            scope = Scope(
                identity.principal, identity.project or self._own_scope.project, caller.roots
            )
        else:
            scope = Scope(identity.principal, self._own_scope.project)
        router = self._routers.get(scope) or self._open(scope)
        if not identity.local and "roots" in caller.capabilities:
            call = _without_roots(call)
        return await router.route(call.method)(call)

    def _open(self, scope: Scope) -> Router:
        if len(self._routers) >= MAX_WORKSPACES:
            self._drop_unused_workspaces()
        workspace = Workspace(self.config, self._report)
        for key, entry in self.config.enabled.items():
            shared = entry.shared and scope != self._own_scope
            own = self._routers[self._own_scope].workspace.upstreams if shared else {}
            workspace.upstreams[key] = own.get(key) or self._new_upstream(scope, key)
        router = self._routers[scope] = Router(workspace, self._sealer)
        for upstream in workspace.upstreams.values():
            if upstream.listing is None:
                upstream.start()
        return router

    def _drop_unused_workspaces(self) -> None:
        for scope, router in list(self._routers.items()):
            workspace = router.workspace
            own = [u for u in workspace.upstreams.values() if not u.entry.shared]
            unused = not workspace.broadcast and all(u.state in ("idle", "failed") for u in own)
            if unused and scope != self._own_scope:
                del self._routers[scope]
                for upstream in own:
                    self._background.spawn(upstream.close())
        if len(self._routers) >= MAX_WORKSPACES:
            raise MCPError(f"{MAX_WORKSPACES} users and projects are active, which is the limit.")

    def _new_upstream(self, scope: Scope, key: str) -> Upstream:
        caller = Caller(Identity(scope.principal), _RELAYED)
        listing = self._listings.get((scope.principal, key))
        connect = partial(self._connect, self.config, scope, key)
        return Upstream(key, self.config.servers[key], connect, caller, listing, self)

    async def _connect(self, config: Config, scope: Scope, key: str) -> Connection:
        entry = config.servers[key]
        launch = Launch(config.path, key, entry, scope.project)
        target = launch.target(system_server(scope.project)._serving if entry.builtin else None)
        roots = launch.roots() or [present(uri=uri, name=name) for uri, name in scope.roots]
        # An instance that was started only to be listed gives way: it may hold a port or a lock.
        spare = self._routers[self._own_scope].workspace.upstreams.get(key)
        if scope != self._own_scope and spare and spare.state == "ready" and not spare.used:
            await spare.stop()
        introduction = Introduction(INFO, _RELAYED, roots or None, entry.question_timeout)
        return await dial(target, introduction, self._era_cache)

    def _users_of(self, upstream: Upstream) -> dict[Scope, Workspace]:
        workspaces = ((scope, router.workspace) for scope, router in self._routers.items())
        return {scope: w for scope, w in workspaces if w.upstreams.get(upstream.key) is upstream}

    def listing_changed(self, upstream: Upstream) -> None:
        for scope, workspace in self._users_of(upstream).items():
            if upstream.listing:
                self._listings[scope.principal, upstream.key] = upstream.listing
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
            log.warning("%s", note)


def _without_roots(call: Call) -> Call:
    """Roots widen what a server will read, so only the owner's local clients may supply them."""
    capabilities = {k: v for k, v in call.caller.capabilities.items() if k != "roots"}
    answers = call.answers and {
        key: answer
        for key, answer in call.answers.items()
        if isinstance(answer, MCPError) or "roots" not in answer
    }
    return replace(call, caller=replace(call.caller, capabilities=capabilities), answers=answers)
