"""Named tokens."""

from mcpyard.web.routes import Route
from mcpyard.web.station import Station


def token_routes(station: Station) -> list[Route]:
    return []
