"""The captured traffic, and its statistics."""

from mcpyard.web.routes import Route
from mcpyard.web.station import Station


def traffic_routes(station: Station) -> list[Route]:
    return []
