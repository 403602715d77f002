"""The hub's servers."""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import Any

from msgspec import Struct

from mcpyard.app.doctor import Diagnosis, finding_of
from mcpyard.app.runtime import Runtime
from mcpyard.config.model import ServerEntry
from mcpyard.core.caller import Identity
from mcpyard.core.faults import Conflict, NotFound
from mcpyard.hub.status import ServerStatus
from mcpyard.hub.upstream.stderr import StderrLine
from mcpyard.version import VERSION
from mcpyard.web.routes import ApiRoute
from mcpyard.wire.fields import field
from mcpyard.wire.methods import SERVER_INFO


class HubInfo(Struct, rename="camel"):
    """`principal` is the caller. `target` is what `mcpyard inspect` started this hub for."""

    version: str
    principal: str
    config: str
    config_error: str | None
    warnings: list[str]
    bundles: list[str]
    target: str | None


class ServerReport(Struct):
    """What `mcpyard doctor` would say, and what the server says of itself."""

    finding: Diagnosis
    info: dict[str, Any] = {}
    capabilities: dict[str, Any] = {}
    instructions: str | None = None


def server_routes(hub: Runtime, inspected: str | None) -> list[ApiRoute]:
    source = hub.source

    def entry_of(key: str) -> ServerEntry:
        if key not in hub.config.servers:
            raise NotFound(f"There is no server {key[:100]!r}. GET /api/servers lists them.")
        return hub.config.servers[key]

    async def get_hub(caller: Identity) -> HubInfo:
        """The hub's version, and the state of its configuration."""
        return HubInfo(
            VERSION,
            caller.principal,
            os.fsencode(source.path).decode(errors="replace"),
            source.fault.message if source.fault else None,
            hub.config.warnings,
            list(hub.config.settings.bundles),
            inspected,
        )

    async def list_servers() -> list[ServerStatus]:
        """Each server's state, latency, last error and recent checks."""
        return hub.dispatcher.statuses()

    async def examine_server(key: str) -> ServerReport:
        """What is wrong with a server, and what the hub changes. Nothing is started."""
        entry_of(key)
        return _report(hub, key)

    async def follow_stderr(key: str) -> AsyncIterator[list[StderrLine]]:
        """A server's last lines on stderr, and then new ones as they come."""
        entry_of(key)
        return hub.dispatcher.pool.stderr.follow(key)

    async def restart_server(key: str) -> list[ServerStatus]:
        """Restart each running instance, or start one. Its calls in flight fail."""
        if entry_of(key).disabled:
            raise Conflict(f'{key} is disabled. Remove its "disabled" from the configuration.')
        running = [u for u in hub.dispatcher.pool.instances(key).values() if u.state != "idle"]
        if not running:
            own = (await hub.dispatcher.open(hub.dispatcher.own_key)).upstreams
            running = [own[key]] if key in own else []
        for upstream in running:
            upstream.restart()
        await asyncio.gather(*(upstream.settled() for upstream in running))
        return [status for status in hub.dispatcher.statuses() if status.server == key]

    return [
        ApiRoute("GET", "/api/hub", get_hub),
        ApiRoute("GET", "/api/servers", list_servers),
        ApiRoute("GET", "/api/servers/{key:path}/report", examine_server),
        ApiRoute("GET", "/api/servers/{key:path}/stderr", follow_stderr),
        ApiRoute("POST", "/api/servers/{key:path}/restart", restart_server),
    ]


def _report(hub: Runtime, key: str) -> ServerReport:
    """Of several instances, the one in trouble is the one to report on."""
    homes = [
        workspace for workspace in hub.dispatcher.workspaces.values() if key in workspace.upstreams
    ]
    if not homes:
        return ServerReport(
            Diagnosis(next(s for s in hub.dispatcher.statuses() if s.server == key))
        )
    workspace = min(
        homes, key=lambda w: (not w.upstreams[key].failure, w.upstreams[key].state == "idle")
    )
    upstream = workspace.upstreams[key]
    finding = finding_of(upstream, workspace.catalogue)
    info = field(upstream.latest.discovery if upstream.latest else {}, "_meta", dict, {}).get(
        SERVER_INFO
    )
    report = ServerReport(finding, info if isinstance(info, dict) else {})
    if listing := upstream.listing:
        report.capabilities, report.instructions = listing.capabilities, listing.instructions
    return report
