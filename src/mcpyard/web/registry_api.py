"""The MCP Registry API."""

from mcpyard.registry.document import ServerJson
from mcpyard.registry.entries import Changed, Entries, Entry, Page, Query, StatusChange, Visibility
from mcpyard.web.operations import Asked, Operations

# Paths are matched once decoded, so the slash in a name may come as / or as %2F.
_ENTRY = "/v0.1/servers/{namespace}/{name}"
_VERSION = _ENTRY + "/versions/{version}"

operations = Operations()


def _entries(asked: Asked) -> Entries:
    return Entries(asked.hub.database)


def _name(asked: Asked) -> str:
    return "{namespace}/{name}".format_map(asked.path)


@operations.on("GET", "/v0.1/servers", query=Query)
async def list_entries(asked: Asked) -> Page:
    """List versions, in the order of their names."""
    return await _entries(asked).page(asked.query)


@operations.on("GET", _ENTRY + "/versions", query=Visibility)
async def list_versions(asked: Asked) -> Page:
    """List an entry's versions, the most recently published first."""
    return await _entries(asked).history(_name(asked), with_deleted=asked.query.include_deleted)


@operations.on("GET", _VERSION, query=Visibility)
async def get_version(asked: Asked) -> Entry:
    """Get one version, or `latest`."""
    version, with_deleted = asked.path["version"], asked.query.include_deleted
    return await _entries(asked).get(_name(asked), version, with_deleted=with_deleted)


@operations.on("POST", "/v0.1/publish", body=ServerJson)
async def publish(asked: Asked) -> Entry:
    """Add a version. Nothing is run or contacted."""
    return await _entries(asked).publish(asked.body)


@operations.on("PUT", _VERSION, body=ServerJson)
async def update_version(asked: Asked) -> Entry:
    """Change how a version is described. What it runs cannot change."""
    return await _entries(asked).update(asked.body, (_name(asked), asked.path["version"]))


@operations.on("DELETE", _VERSION)
async def delete_version(asked: Asked) -> Entry:
    """Mark a version as deleted, and disable it."""
    return (await _set_status(asked, StatusChange("deleted"))).servers[0]


@operations.on("PATCH", _VERSION + "/status", body=StatusChange)
async def set_version_status(asked: Asked) -> Entry:
    """Set the status of one version."""
    return (await _set_status(asked, asked.body)).servers[0]


@operations.on("PATCH", _ENTRY + "/status", body=StatusChange)
async def set_entry_status(asked: Asked) -> Changed:
    """Set the status of every version."""
    return await _set_status(asked, asked.body)


async def _set_status(asked: Asked, change: StatusChange) -> Changed:
    return await _entries(asked).set_status(_name(asked), asked.path.get("version"), change)
