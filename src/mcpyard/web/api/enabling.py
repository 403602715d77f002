"""Enabling servers from the registry."""

from msgspec import Struct

from mcpyard.app.runtime import Runtime
from mcpyard.registry.enabling import Choice, Enabled, Enabler, Plan
from mcpyard.registry.sync import SyncReport, SyncRequest, sync
from mcpyard.web.routes import ApiRoute


class Removed(Struct):
    """The keys of the servers and bundles that left the hub."""

    removed: list[str]


def enabling_routes(hub: Runtime) -> list[ApiRoute]:
    source = hub.source

    def enabling() -> Enabler:
        return Enabler(hub.database, source.file)

    async def plan(body: Choice) -> Plan:
        """Show what enabling an entry would run. Nothing changes."""
        return await enabling().plan(body)

    async def enable(body: Choice) -> Plan:
        """Enable an entry. `confirm` must be the digest of its plan."""
        enabled = await enabling().enable(body)
        await hub.changes.catch_up()
        return enabled

    async def list_enabled() -> list[Enabled]:
        """The servers that are enabled from the registry, with their health."""
        return await enabling().enabled(hub.dispatcher.statuses())

    async def disable(key: str) -> Removed:
        """Take a server out of the hub by its key, or all that an entry added by its name."""
        removed = await enabling().disable(key)
        await hub.changes.catch_up()
        return Removed(removed)

    async def sync_from(body: SyncRequest) -> SyncReport:
        """Copy what has changed in another registry."""
        report = await sync(hub.database, body)
        await hub.changes.catch_up()
        return report

    return [
        ApiRoute("POST", "/api/registry/plan", plan, is_change=False),
        ApiRoute("POST", "/api/registry/enabled", enable),
        ApiRoute("GET", "/api/registry/enabled", list_enabled),
        ApiRoute("DELETE", "/api/registry/enabled/{key:path}", disable),
        ApiRoute("POST", "/api/registry/sync", sync_from),
    ]
