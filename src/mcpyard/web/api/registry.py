"""The MCP Registry API, under `/v0.1`.

A name's slash may come plain or encoded, so the name is matched as two parts of the path.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from mcpyard.registry.entries import (
    Changed,
    Entries,
    EntryPage,
    Query,
    RegistryEntry,
    StatusChange,
    Visibility,
)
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
