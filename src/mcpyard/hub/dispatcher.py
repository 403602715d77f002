"""Finding each caller's workspace, over one pool of servers, and keeping them all up to date."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Self

from msgspec import Struct

from mcpyard.config.home import Home
from mcpyard.config.model import BundleEntry, Config, ServerEntry
from mcpyard.core.background import Background
from mcpyard.core.call import OWNER, Caller, Event, Identity
from mcpyard.core.masking import Masker
from mcpyard.core.sealing import Sealer, new_replica_id
from mcpyard.hub.catalogue.bundles import Bundles, Selection, unknown_bundle
from mcpyard.hub.catalogue.merge import SharedParts
from mcpyard.hub.catalogue.pins import Pins
from mcpyard.hub.catalogue.section import Note
from mcpyard.hub.catalogue.view import View
from mcpyard.hub.upstream.health import Check
from mcpyard.hub.upstream.pool import InstanceKey, Pool, WorkspaceKey
from mcpyard.hub.upstream.supervisor import Upstream
from mcpyard.hub.workspace import BundleEndpoint, Workspace
from mcpyard.store.approvals import withdraw_all
from mcpyard.store.changes import ChangeFeed
from mcpyard.store.database import Database, StoreError, shared_key
from mcpyard.transport.dial import Serving
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import Fields
from mcpyard.wire.methods import PROMPTS, RESOURCES, TEMPLATES, TOOLS

state_log = logging.getLogger("mcpyard.servers")
note_log = logging.getLogger("mcpyard.catalogue")

MAX_WORKSPACES = 256
_MAX_NOTES = 10_000
_LINGER_SECONDS = 2.0  # Some clients open a session for each request.
_NOUNS = {"tool": TOOLS, "prompt": PROMPTS, "resource": RESOURCES, "template": TEMPLATES}


class ServerStatus(Struct, rename="camel", omit_defaults=True):
    server: str
    state: str
    project: str | None = None
    revision: str | None = None
    offers: dict[str, int] | None = None
    calls: int = 0
    error: str | None = None  # Why it is failed or unhealthy now.
    latency_ms: float | None = None
    last_error: Check | None = None
    history: list[Check] = []  # Oldest first.
    transport: str | None = None  # None for a URL that has yet to be reached.

    def __str__(self) -> str:
        line = f"{self.server}: {self.state}"
        if self.error:
            return f"{line}. {self.error}"
        if self.offers is None or self.state == "starting":
            return line
        counts = [
            f"{n} {noun}{'s' * (n != 1)}" for noun, n in self.offers.items() if n or noun == "tool"
        ]
        when = f"MCP {self.revision}" if self.state == "ready" else "starts on first use"
        return f"{line} ({', '.join(counts)}; {when})"


def status_of(upstream: Upstream, key: InstanceKey | None = None) -> ServerStatus:
    listing, health, latest = upstream.listing, upstream.health, upstream.latest
    failing = upstream.state == "failed" or (upstream.state == "ready" and health.failures_in_a_row)
    error = (
        health.last_error.error
        if health.last_error and failing
        else upstream.list_errors.get(TOOLS)
    )
    detected = None
    if latest and upstream.entry.url:
        detected = "sse" if latest.link.channel.predates_stateless else "http"
    return ServerStatus(
        upstream.key,
        "unhealthy" if error and upstream.state == "ready" else upstream.state,
        None
        if key is None or upstream.entry.shared
        else os.fsencode(key.project).decode(errors="replace"),
        latest.revision.name if latest else None,
        {noun: listing.items(kind).count for noun, kind in _NOUNS.items()} if listing else None,
        upstream.calls,
        error,
        health.history[-1].latency_ms if health.history else None,
        health.last_error,
        list(health.history),
        _transport(upstream.entry, detected),
    )


def _transport(entry: ServerEntry, detected: str | None = None) -> str | None:
    return "builtin" if entry.builtin else "stdio" if entry.command else entry.type or detected


def statuses(config: Config, pool: Pool) -> list[ServerStatus]:
    """One for each instance that is not idle, and one for each server that has no such instance."""
    found = []
    for key, entry in config.servers.items():
        instances = [*pool.instances(key).items()]
        active = [status_of(u, place) for place, u in instances if u.state != "idle"]
        dormant = [status_of(u) for _, u in instances[:1]]
        state = "disabled" if entry.disabled else "idle"
        found += active or dormant or [ServerStatus(key, state, transport=_transport(entry))]
    return found


class Dispatcher:
    def __init__(
        self,
        config: Config,
        home: Home,
        masker: Masker,
        builtins: Mapping[str, Serving],
        announce: Callable[[Event], None],
    ) -> None:
        self.config = config
        self.home = home
        self.masker = masker
        self.database = Database(home)
        self.changes = ChangeFeed(self.database)
        self.sealer = Sealer()
        self.replica_id = new_replica_id() if self.database.is_shared else ""
        self.own_key = WorkspaceKey(OWNER.principal, os.getcwd())
        self.workspaces: dict[WorkspaceKey, Workspace] = {}
        self.pool = Pool(home, self.own_key, self.database, self.changes, masker, builtins, self)
        self._pins = Pins(self.database, self.changes, announce, lambda: self.config, self._changed)
        self._shared = SharedParts()
        self._changing = asyncio.Lock()
        self._sweeping = Background()
        self._reported: set[Note] = set()
        self._states: dict[str, str] = {}  # What was last logged of each server.

    async def __aenter__(self) -> Self:
        try:
            await self._load_key()
        except StoreError:  # Until the database is back, seals are good only in this process.
            self.changes.on("keys", self._load_key)
        return self

    async def _load_key(self) -> None:
        self.sealer = Sealer(await self.database.run(partial(shared_key, name="sealing")))

    async def __aexit__(self, *exc_info: object) -> None:
        await self._sweeping.close()
        async with self._changing:
            await asyncio.gather(*(workspace.close() for workspace in self.workspaces.values()))
            await self.pool.close()
            await self._pins.close()
            await self.database.close()

    def workspace_key(self, caller: Caller) -> WorkspaceKey:
        identity, project = caller.identity, self.own_key.project
        if identity.local:
            return WorkspaceKey(identity.principal, identity.project or project, caller.roots)
        return WorkspaceKey(identity.principal, project)

    async def endpoint(self, caller: Caller) -> BundleEndpoint:
        """What the hub shows this caller."""
        identity, key = caller.identity, self.workspace_key(caller)
        bundles = identity.granted if identity.bundle is None else self._chosen(identity)
        workspace = self.workspaces.get(key)
        if workspace is None or bundles not in workspace.endpoints:
            # Others than the owner start no server that lies outside their bundles.
            workspace = await self.open(key, None if key.principal == OWNER.principal else bundles)
        workspace.left_at = None
        return workspace.endpoint(bundles)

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
        endpoint = await self.endpoint(Caller(Identity(OWNER.principal, bundle=bundle)))
        await endpoint.settle()
        return endpoint.view

    async def bundle_contents(self, bundle: str) -> dict[str, list[str]]:
        return {kind.key: list(offers) for kind, offers in (await self.view(bundle)).offers.items()}

    def statuses(self) -> list[ServerStatus]:
        return statuses(self.config, self.pool)

    async def open(self, key: WorkspaceKey, reach: Bundles = None) -> Workspace:
        """Of its servers, those with no stored catalogue start now."""
        async with self._changing:
            workspace = self.workspaces.get(key)
            if workspace is None:
                if len(self.workspaces) >= MAX_WORKSPACES:
                    await self._make_room()
                workspace = Workspace(
                    key, self.config, self._pins, self._shared, self.replica_id, self._report
                )
            reach = None if reach is None or workspace.reach is None else reach | workspace.reach
            if reach != workspace.reach:
                await self._provide(workspace, reach)
            self.workspaces[key] = workspace
            return workspace

    async def _provide(self, workspace: Workspace, reach: Bundles) -> None:
        config = self.config
        is_wanted = bool if reach is None else Selection(reach, config).may_use
        workspace.reconfigure(config, await self.pool.provide(config, workspace.key, is_wanted))
        workspace.reach = reach

    async def reconfigure(self, config: Config) -> None:
        async with self._changing:
            self.config = config
            for workspace in self.workspaces.values():
                await self._provide(workspace, workspace.reach)
                await asyncio.sleep(0)  # With many workspaces, calls get their turn in between.
            await self._drop([])

    async def dismiss(self, principal: str) -> None:
        """Leave nothing of the principal's running, and nothing for a later one of that name."""
        async with self._changing:
            await self._drop([key for key in self.workspaces if key.principal == principal])
        with suppress(StoreError):  # They expire by themselves.
            await self.database.run(partial(withdraw_all, principal=principal))

    def client_left(self, identity: Identity) -> None:
        """Its workspaces go as soon as nobody uses them and nothing in them would be lost."""
        own = self.workspace_key(Caller(identity))
        for key, workspace in self.workspaces.items():
            if (key.principal, key.project) == (own.principal, own.project) and key != self.own_key:
                workspace.left_at = time.monotonic()
                if not self._sweeping:
                    self._sweeping.spawn(self._sweep())

    async def _sweep(self) -> None:
        while any(workspace.left_at for workspace in self.workspaces.values()):
            await asyncio.sleep(_LINGER_SECONDS)
            async with self._changing:
                before = time.monotonic() - _LINGER_SECONDS
                left = [w for w in self.workspaces.values() if w.left_at and w.left_at < before]
                if unused := [w.key for w in left if not (w.is_busy or w.holds_state)]:
                    await self._drop(unused)

    async def _make_room(self) -> None:
        """Those that hold nothing go first; failing that, the oldest that nobody is using."""
        unused = [workspace for workspace in self.workspaces.values() if not workspace.is_busy]
        await self._drop([w.key for w in [w for w in unused if not w.holds_state] or unused[:1]])
        if len(self.workspaces) >= MAX_WORKSPACES:
            raise MCPError(f"{MAX_WORKSPACES} users and projects are active, which is the limit.")

    async def _drop(self, keys: list[WorkspaceKey]) -> None:
        """With them goes each instance that no workspace has any longer."""
        dropped = [self.workspaces.pop(key) for key in keys]
        self.pool.keep_only({u for w in self.workspaces.values() for u in w.upstreams.values()})
        await asyncio.gather(*(workspace.close() for workspace in dropped))

    def _users_of(self, upstream: Upstream) -> list[Workspace]:
        return [w for w in self.workspaces.values() if w.upstreams.get(upstream.key) is upstream]

    def listing_read(self, upstream: Upstream, *, changed: bool) -> None:
        self.pool.remember(upstream)
        self._pins.notice(upstream)
        if changed:
            for workspace in self._users_of(upstream):
                workspace.changed()

    def _changed(self) -> None:
        for workspace in self.workspaces.values():
            workspace.changed()

    def state_changed(self, upstream: Upstream) -> None:
        """A failure that repeats is logged only once."""
        line, is_retry = str(status_of(upstream)), upstream.state == "starting" and upstream.failure
        if not is_retry and self._states.get(upstream.key) != line:
            self._states[upstream.key] = line
            state_log.log(
                logging.WARNING if upstream.state == "failed" else logging.INFO, "%s", line
            )

    def notified(self, upstream: Upstream, served: set[str], method: str, params: Fields) -> None:
        users = self._users_of(upstream)
        if len({workspace.key.principal for workspace in users} | served) == 1:
            for workspace in users:
                workspace.relay(upstream.key, method, self.masker.known_in(params))

    def _report(self, notes: Iterable[Note]) -> None:
        for note in notes:
            if note not in self._reported and len(self._reported) < _MAX_NOTES:
                self._reported.add(note)
                note_log.warning("%s", note)
