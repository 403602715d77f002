"""Calls that wait for approval, and definitions that wait to be accepted."""

from mcpyard.web.routes import Route
from mcpyard.web.station import Station


def approval_routes(station: Station) -> list[Route]:
    return []
