"""The hub's servers."""

from mcpyard.hub.status import ServerStatus, statuses
from mcpyard.web.routes import Route
from mcpyard.web.station import Station


def server_routes(station: Station) -> list[Route]:
    async def list_servers() -> list[ServerStatus]:
        """Each server's state, latency, last error and recent checks."""
        return statuses(station.hub)

    return [Route("GET", "/api/servers", list_servers)]
