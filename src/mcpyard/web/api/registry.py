"""The MCP Registry API under `/v0.1`, and the routes that enable servers and store bundles.

A name's slash may come plain or encoded, so the name is matched as two parts of the path.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct

from mcpyard.app.runtime import Runtime
from mcpyard.config.model import BundleEntry
from mcpyard.registry.bundles import Bundle, Bundles, Publication
from mcpyard.registry.enable import Choice, Enabled, Enabler, Plan
from mcpyard.registry.entries import (
    Changed,
    Entries,
    EntryPage,
    Query,
    RegistryEntry,
    StatusChange,
    Visibility,
)
from mcpyard.registry.sync import SyncReport, SyncRequest, sync
from mcpyard.web.routes import ApiRoute

_SERVER = "/v0.1/servers/{namespace}/{name}"
_VERSION = _SERVER + "/versions/{version}"


def registry_routes(entries: Entries, refresh: Callable[[], Awaitable[None]]) -> list[ApiRoute]:
    async def list_entries(query: Query) -> EntryPage:
        """List entries, a page at a time."""
        return await entries.page(query)

    async def list_versions(namespace: str, name: str, query: Visibility) -> EntryPage:
        """List an entry's versions, the newest first."""
        return await entries.history(f"{namespace}/{name}", with_deleted=query.include_deleted)

    async def get_version(
        namespace: str, name: str, version: str, query: Visibility
    ) -> RegistryEntry:
        """Get one version, or `latest`."""
        return await entries.get(f"{namespace}/{name}", version, with_deleted=query.include_deleted)

    async def publish(body: dict[str, Any]) -> RegistryEntry:
        """Publish a server.json. Nothing is run or contacted."""
        return await entries.publish(body)

    async def update_version(
        namespace: str, name: str, version: str, body: dict[str, Any]
    ) -> RegistryEntry:
        """Change how a version is described. What it runs cannot change."""
        return await entries.update(body, (f"{namespace}/{name}", version))

    async def change(name: str, version: str | None, status: StatusChange) -> Changed:
        changed = await entries.set_status(name, version, status)
        await refresh()
        return changed

    async def set_entry_status(namespace: str, name: str, body: StatusChange) -> Changed:
        """Deprecate, delete or restore every version."""
        return await change(f"{namespace}/{name}", None, body)

    async def set_version_status(
        namespace: str, name: str, version: str, body: StatusChange
    ) -> RegistryEntry:
        """Deprecate, delete or restore one version."""
        return (await change(f"{namespace}/{name}", version, body)).servers[0]

    async def delete_version(namespace: str, name: str, version: str) -> RegistryEntry:
        """Delete one version. If it is enabled, it leaves the hub."""
        return await set_version_status(namespace, name, version, StatusChange("deleted"))

    return [
        ApiRoute("GET", "/v0.1/servers", list_entries),
        ApiRoute("POST", "/v0.1/publish", publish),
        ApiRoute("GET", f"{_SERVER}/versions", list_versions),
        ApiRoute("PATCH", f"{_SERVER}/status", set_entry_status),
        ApiRoute("PATCH", f"{_VERSION}/status", set_version_status),
        ApiRoute("GET", _VERSION, get_version),
        ApiRoute("PUT", _VERSION, update_version),
        ApiRoute("DELETE", _VERSION, delete_version),
    ]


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


def bundle_routes(hub: Runtime) -> list[ApiRoute]:
    source = hub.source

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
        return await hub.dispatcher.bundle_contents(name)

    async def put_bundle(name: str, body: BundleEntry) -> Bundle:
        """Create or replace a stored bundle. Its clients are told."""
        bundle = await bundles().put(name, body)
        await hub.changes.catch_up()
        return bundle

    async def remove_bundle(name: str) -> Removed:
        """Remove a stored bundle."""
        removed = await bundles().remove(name)
        await hub.changes.catch_up()
        return Removed(removed)

    async def publish_bundle(name: str, body: Publication) -> RegistryEntry:
        """Publish a bundle to the registry, naming the servers that it needs."""
        return await bundles().publish(name, body)

    return [
        ApiRoute("GET", "/api/bundles", list_bundles),
        ApiRoute("GET", "/api/bundles/{name}", get_bundle),
        ApiRoute("PUT", "/api/bundles/{name}", put_bundle),
        ApiRoute("DELETE", "/api/bundles/{name}", remove_bundle),
        ApiRoute("GET", "/api/bundles/{name}/contents", get_bundle_contents),
        ApiRoute("POST", "/api/bundles/{name}/publish", publish_bundle),
    ]
