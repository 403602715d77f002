"""Stored bundles."""

from mcpyard.app.runtime import Runtime
from mcpyard.config.model import BundleEntry
from mcpyard.registry.bundles import Bundle, Bundles, Publication
from mcpyard.registry.entries import RegistryEntry
from mcpyard.web.api.enabling import Removed
from mcpyard.web.routes import ApiRoute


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
