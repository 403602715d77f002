"""The administrator's routes, and the application that has all the routes."""

import asyncio
import os
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Any

from msgspec import Meta, Struct
from starlette.applications import Starlette

from mcpyard.app.agents import AgentInfo
from mcpyard.app.doctor import Diagnosis, finding_of
from mcpyard.app.runtime import Runtime
from mcpyard.audit.records import (
    MAX_PAGE,
    AuditFilter,
    AuditPage,
    AuditQuery,
    AuditReader,
    Record,
    Seq,
)
from mcpyard.config.model import ServerEntry
from mcpyard.core.call import Identity
from mcpyard.core.faults import Conflict, NotFound
from mcpyard.hub.dispatcher import ServerStatus
from mcpyard.hub.upstream.health import StderrLine
from mcpyard.monitor.capture import TrafficDetail, TrafficFilter, TrafficPage
from mcpyard.monitor.reader import CaptureReader, trace_lines
from mcpyard.monitor.replay import TraceLine
from mcpyard.monitor.statistics import DAY, TrafficStatistics
from mcpyard.registry.entries import Entries
from mcpyard.store import approvals
from mcpyard.store.approvals import Approval, DefinitionChange, accept, changes
from mcpyard.store.runs import RunQuery, Runs
from mcpyard.store.tokens import NewToken, Token, TokenRequest, Tokens
from mcpyard.store.transcripts import Run
from mcpyard.version import VERSION
from mcpyard.web.api.registry import bundle_routes, enabling_routes, registry_routes
from mcpyard.web.api.trial import trying_routes
from mcpyard.web.page import InspectorPage
from mcpyard.web.routes import ApiRoute, application
from mcpyard.wire.fields import field
from mcpyard.wire.methods import SERVER_INFO


class Submission(Struct, forbid_unknown_fields=True):
    """A job for an agent."""

    agent: str
    prompt: Annotated[str, Meta(min_length=1)]


def agent_routes(hub: Runtime) -> list[ApiRoute]:
    runs = Runs(hub.database)

    async def list_agents() -> list[AgentInfo]:
        """List the configured agents, each with what keeps it from working, if anything does."""
        return await hub.agents.described()

    async def submit_run(body: Submission, caller: Identity) -> Run:
        """Queue a job. It runs with the caller's rights, and survives a restart of the hub."""
        return await hub.agents.submit(body.agent, body.prompt, caller)

    async def list_runs(query: RunQuery) -> list[Run]:
        """List runs, the newest first, without their steps."""
        return await runs.find(query)

    async def get_run(id: str) -> Run:
        """Get a run as a tree of model turns, tool calls and the runs that those began."""
        return (await runs.get(id)).run

    async def follow_run(id: str) -> AsyncIterator[Run]:
        """Get the tree now and after each change, until the run ends."""
        await runs.get(id)  # An unknown run is refused while the status can still say so.
        return runs.follow(id)

    async def cancel_run(id: str) -> Run:
        """Cancel a run, with its calls in flight and its delegates."""
        run = await runs.cancel(id)
        await hub.changes.catch_up()
        return run

    return [
        ApiRoute("GET", "/api/agents", list_agents),
        ApiRoute("POST", "/api/runs", submit_run),
        ApiRoute("GET", "/api/runs", list_runs),
        ApiRoute("GET", "/api/runs/{id}", get_run),
        ApiRoute("GET", "/api/runs/{id}/follow", follow_run),
        ApiRoute("POST", "/api/runs/{id}/cancel", cancel_run),
    ]


class Decision(Struct, forbid_unknown_fields=True):
    """`comment` is shown to the caller."""

    approve: bool
    comment: Annotated[str, Meta(max_length=1000)] | None = None


class ChangeQuery(Struct, forbid_unknown_fields=True):
    """With `all`, also the changes that are in force."""

    all: bool = False
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


def approval_routes(hub: Runtime) -> list[ApiRoute]:

    async def list_approvals() -> list[Approval]:
        """The calls that wait, and those whose decision has yet to be collected."""
        return await hub.database.read(approvals.open_approvals)

    async def decide(id: str, body: Decision, caller: Identity) -> Approval:
        """Approve or deny one call."""
        decide = partial(approvals.decide, approved=body.approve, comment=body.comment)
        approval = await hub.database.run(lambda db: decide(db, id, caller.principal))
        await hub.changes.catch_up()
        return approval

    async def list_changes(query: ChangeQuery) -> list[DefinitionChange]:
        """The changed definitions that are withheld, the newest first."""
        return await hub.database.read(
            partial(changes, limit=query.limit, only_withheld=not query.all)
        )

    async def accept_change(id: str) -> DefinitionChange:
        """Offer exactly this withheld definition."""
        change = await hub.database.run(partial(accept, change_id=id))
        await hub.changes.catch_up()
        return change

    return [
        ApiRoute("GET", "/api/approvals", list_approvals),
        ApiRoute("POST", "/api/approvals/{id}", decide),
        ApiRoute("GET", "/api/changes", list_changes),
        ApiRoute("POST", "/api/changes/{id}/accept", accept_change),
    ]


class AuditFollowing(AuditFilter, kw_only=True):
    after: Annotated[Seq | None, Meta(description="The seq last seen. Default: from now.")] = None


def audit_routes(hub: Runtime) -> list[ApiRoute]:
    database = hub.database

    async def list_audit(query: AuditQuery) -> AuditPage:
        """List the audit log's records, the newest first, a page at a time."""
        await hub.audit.flush()
        return await AuditReader(database, query).page(min(query.limit, MAX_PAGE), query.cursor)

    async def follow_audit(query: AuditFollowing) -> AsyncIterator[Record]:
        """Stream the audit log's records as they are written."""
        async for record in AuditReader(database, query).following(query.after):
            yield record

    return [
        ApiRoute("GET", "/api/audit", list_audit),
        ApiRoute("GET", "/api/audit/follow", follow_audit),
    ]


def token_routes(hub: Runtime) -> list[ApiRoute]:
    tokens = Tokens(hub.database)

    async def list_tokens() -> list[Token]:
        """List the named tokens, without their secrets."""
        return await tokens.all()

    async def create_token(body: TokenRequest) -> NewToken:
        """Create a named token. Only this reply has its secret."""
        return await tokens.create(body, hub.config.settings.bundles)

    async def revoke_token(name: str, caller: Identity) -> Token:
        """Revoke a token, and end its sessions, streams and calls."""
        revoked = await tokens.revoke(name)
        if name != caller.principal:  # That would cut off this very reply. It follows in a moment.
            await hub.changes.catch_up()
        return revoked

    return [
        ApiRoute("GET", "/api/tokens", list_tokens),
        ApiRoute("POST", "/api/tokens", create_token),
        ApiRoute("DELETE", "/api/tokens/{name}", revoke_token),
    ]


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


class TrafficExport(TrafficFilter):
    follow: bool = False  # Go on with each exchange as it ends.


class StatisticsQuery(Struct, forbid_unknown_fields=True):
    seconds: Annotated[int, Meta(ge=5, le=DAY)] = 900  # How far back.
    server: str | None = None
    name: str | None = None  # The server's own name for a tool or prompt.


def traffic_routes(hub: Runtime) -> list[ApiRoute]:
    monitor = hub.monitor
    reader = CaptureReader(monitor.capture, hub.masker)

    async def list_traffic(query: TrafficFilter) -> TrafficPage:
        """A summary of each exchange that is kept, running ones included."""
        return await reader.page(query)

    async def follow_traffic(query: TrafficFilter) -> AsyncIterator[TrafficPage]:
        """First what is kept, then the exchanges that begin or end, a few at a time."""
        async for page in reader.pages(query):
            yield page

    async def export_traffic(query: TrafficExport) -> AsyncIterator[TrafficDetail]:
        """Each exchange that has ended, in full."""
        async for detail in reader.details(query, follow=query.follow):
            yield detail

    async def record_traffic(query: TrafficExport) -> AsyncIterator[TraceLine]:
        """The lines of a trace for `mcpyard replay`."""
        lines = trace_lines(hub.dispatcher, reader, query, follow=query.follow)
        async for line in lines:
            yield line

    async def get_traffic(id: str) -> TrafficDetail:
        """One exchange, with the messages of both legs."""
        return await reader.detail(id)

    async def clear_traffic() -> TrafficPage:
        """Forget the exchanges that have ended."""
        monitor.capture.clear()
        return await reader.page(TrafficFilter())

    async def traffic_statistics(query: StatisticsQuery) -> TrafficStatistics:
        """Calls, errors and latency over time, by server and by tool."""
        return monitor.statistics.over(query.seconds, query.server, query.name)

    return [
        ApiRoute("GET", "/api/traffic", list_traffic),
        ApiRoute("DELETE", "/api/traffic", clear_traffic),
        ApiRoute("GET", "/api/traffic/live", follow_traffic),
        ApiRoute("GET", "/api/traffic/export", export_traffic),
        ApiRoute("GET", "/api/traffic/recording", record_traffic),
        ApiRoute("GET", "/api/traffic/statistics", traffic_statistics),
        ApiRoute("GET", "/api/traffic/{id}", get_traffic),
    ]


_PARTS = (
    trying_routes,
    token_routes,
    approval_routes,
    audit_routes,
    traffic_routes,
    agent_routes,
    enabling_routes,
    bundle_routes,
)


def api_application(hub: Runtime, page: InspectorPage) -> Starlette:
    registry = registry_routes(Entries(hub.database), hub.changes.catch_up)
    return application(
        [
            *registry,
            *server_routes(hub, page.target),
            *(route for part in _PARTS for route in part(hub)),
        ],
        hub,
    )
