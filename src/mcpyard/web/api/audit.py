"""The audit log."""

from mcpyard.web.routes import Route
from mcpyard.web.station import Station


def audit_routes(station: Station) -> list[Route]:
    return []
