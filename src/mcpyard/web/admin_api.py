"""The admin API: the hub's servers, what is enabled from the registry, and bundles."""

from msgspec import Struct

from mcpyard.config.model import BundleEntry
from mcpyard.hub.status import ServerStatus, statuses
from mcpyard.registry.bundles import Bundle, Bundles, Publication
from mcpyard.registry.enabling import Choice, Enabled, Enabling, Plan
from mcpyard.registry.entries import Entry
from mcpyard.registry.errors import NotFound
from mcpyard.registry.sync import SyncReport, SyncRequest, sync
from mcpyard.web.operations import Asked, Operations

operations = Operations()


class Servers(Struct):
    servers: list[ServerStatus]


class EnabledServers(Struct):
    servers: list[Enabled]


class BundleList(Struct):
    bundles: list[Bundle]


class Removed(Struct):
    """The keys of the servers and bundles that left the hub."""

    removed: list[str]


def _enabling(asked: Asked) -> Enabling:
    return Enabling(asked.hub.database, asked.source.file)


def _bundles(asked: Asked) -> Bundles:
    return Bundles(asked.hub.database, asked.source.file)


@operations.on("GET", "/api/servers")
async def list_servers(asked: Asked) -> Servers:
    """The state and health of every server. None is woken."""
    return Servers(statuses(asked.hub))


@operations.on("POST", "/api/registry/plan", body=Choice)
async def plan(asked: Asked) -> Plan:
    """Show what enabling an entry would run, and the variables that it takes."""
    return await _enabling(asked).plan(asked.body)


@operations.on("POST", "/api/registry/enabled", body=Choice)
async def enable(asked: Asked) -> Plan:
    """Enable a server, or a bundle with its servers."""
    return await _enabling(asked).enable(asked.body)


@operations.on("GET", "/api/registry/enabled")
async def list_enabled(asked: Asked) -> EnabledServers:
    """The servers enabled from the registry, with their health."""
    return EnabledServers(await _enabling(asked).enabled(statuses(asked.hub)))


@operations.on("DELETE", "/api/registry/enabled/{key}")
async def disable(asked: Asked) -> Removed:
    """Take a server or a published bundle out of the hub, and forget its values."""
    return Removed(await _enabling(asked).disable(asked.path["key"]))


@operations.on("POST", "/api/registry/sync", body=SyncRequest)
async def sync_registry(asked: Asked) -> SyncReport:
    """Copy what has changed in another registry."""
    return await sync(asked.hub.database, asked.body)


@operations.on("GET", "/api/bundles")
async def list_bundles(asked: Asked) -> BundleList:
    """The bundles of the file and of the database."""
    return BundleList(await _bundles(asked).all())


@operations.on("GET", "/api/bundles/{name}")
async def get_bundle(asked: Asked) -> Bundle:
    """A bundle's definition."""
    return await _bundles(asked).get(asked.path["name"])


@operations.on("GET", "/api/bundles/{name}/contents")
async def get_bundle_contents(asked: Asked) -> dict[str, list[str]]:
    """The names of the tools, prompts, resources and resource templates that a bundle now has."""
    await asked.source.catch_up(asked.hub)
    if (name := asked.path["name"]) not in asked.hub.config.settings.bundles:
        raise NotFound(f"The hub serves no bundle {name[:80]!r}.")
    return await asked.hub.bundle_contents(name)


@operations.on("PUT", "/api/bundles/{name}", body=BundleEntry)
async def put_bundle(asked: Asked) -> Bundle:
    """Define a bundle, or replace its definition."""
    return await _bundles(asked).put(asked.path["name"], asked.body)


@operations.on("DELETE", "/api/bundles/{name}")
async def remove_bundle(asked: Asked) -> Removed:
    """Remove a bundle from the database."""
    return Removed(await _bundles(asked).remove(asked.path["name"]))


@operations.on("POST", "/api/bundles/{name}/publish", body=Publication)
async def publish_bundle(asked: Asked) -> Entry:
    """Publish a bundle to the registry, with the entries of its servers but not their values."""
    return await _bundles(asked).publish(asked.path["name"], asked.body)
