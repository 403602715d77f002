"""Using the hub's tools, resources and prompts as an administrator."""

from mcpyard.web.routes import Route
from mcpyard.web.station import Station


def trying_routes(station: Station) -> list[Route]:
    return []
