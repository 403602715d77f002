"""The administrator's API, under `/api`."""

from msgspec import Struct
from starlette.applications import Starlette

from mcpyard.config.model import BundleEntry
from mcpyard.hub.hub import Hub
from mcpyard.hub.reloading import Source
from mcpyard.hub.status import ServerStatus, statuses
from mcpyard.registry.bundles import Bundle, Bundles, Publication
from mcpyard.registry.enabling import Choice, Enabled, Enabling, Plan
from mcpyard.registry.entries import Entries, Entry
from mcpyard.registry.sync import SyncReport, SyncRequest, sync
from mcpyard.web.registry_api import registry_routes
from mcpyard.web.routes import Route, application


class Removed(Struct):
    """The keys of the servers and bundles that left the hub."""

    removed: list[str]


def api_application(hub: Hub, source: Source) -> Starlette:
    registry = registry_routes(Entries(hub.database), lambda: source.refresh(hub))
    return application([*registry, *_server_routes(hub, source), *_bundle_routes(hub, source)])


def _server_routes(hub: Hub, source: Source) -> list[Route]:
    def enabling() -> Enabling:
        return Enabling(hub.database, source.file)

    async def list_servers() -> list[ServerStatus]:
        """Each server's state, latency, last error and recent checks."""
        return statuses(hub)

    async def plan(body: Choice) -> Plan:
        """Show what enabling an entry would run. Nothing changes."""
        return await enabling().plan(body)

    async def enable(body: Choice) -> Plan:
        """Enable an entry. `confirm` must be the digest of its plan."""
        enabled = await enabling().enable(body)
        await source.refresh(hub)
        return enabled

    async def list_enabled() -> list[Enabled]:
        """The servers that are enabled from the registry, with their health."""
        return await enabling().enabled(statuses(hub))

    async def disable(key: str) -> Removed:
        """Take a server out of the hub by its key, or all that an entry added by its name."""
        removed = await enabling().disable(key)
        await source.refresh(hub)
        return Removed(removed)

    async def sync_from(body: SyncRequest) -> SyncReport:
        """Copy what has changed in another registry."""
        report = await sync(hub.database, body)
        await source.refresh(hub)
        return report

    return [
        Route("GET", "/api/servers", list_servers),
        Route("POST", "/api/registry/plan", plan),
        Route("POST", "/api/registry/enabled", enable),
        Route("GET", "/api/registry/enabled", list_enabled),
        Route("DELETE", "/api/registry/enabled/{key:path}", disable),
        Route("POST", "/api/registry/sync", sync_from),
    ]


def _bundle_routes(hub: Hub, source: Source) -> list[Route]:
    def bundles() -> Bundles:
        return Bundles(hub.database, source.file)

    async def list_bundles() -> list[Bundle]:
        """List the bundles of the file and of the database."""
        return await bundles().all()

    async def get_bundle(name: str) -> Bundle:
        """Get a bundle's definition."""
        return await bundles().get(name)

    async def get_bundle_contents(name: str) -> dict[str, list[str]]:
        """The tools, prompts, resources and templates that a bundle has now."""
        await bundles().get(name)
        return await hub.bundle_contents(name)

    async def put_bundle(name: str, body: BundleEntry) -> Bundle:
        """Create or replace a stored bundle. Its clients are told."""
        bundle = await bundles().put(name, body)
        await source.refresh(hub)
        return bundle

    async def remove_bundle(name: str) -> Removed:
        """Remove a stored bundle."""
        removed = await bundles().remove(name)
        await source.refresh(hub)
        return Removed(removed)

    async def publish_bundle(name: str, body: Publication) -> Entry:
        """Publish a bundle to the registry, naming the servers that it needs."""
        return await bundles().publish(name, body)

    return [
        Route("GET", "/api/bundles", list_bundles),
        Route("GET", "/api/bundles/{name}", get_bundle),
        Route("PUT", "/api/bundles/{name}", put_bundle),
        Route("DELETE", "/api/bundles/{name}", remove_bundle),
        Route("GET", "/api/bundles/{name}/contents", get_bundle_contents),
        Route("POST", "/api/bundles/{name}/publish", publish_bundle),
    ]
