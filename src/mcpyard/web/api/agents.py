"""Agents and their runs."""

from mcpyard.web.routes import Route
from mcpyard.web.station import Station


def agent_routes(station: Station) -> list[Route]:
    return []
