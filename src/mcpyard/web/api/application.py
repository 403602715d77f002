"""All the routes, as one application."""

from starlette.applications import Starlette

from mcpyard.app.runtime import Runtime
from mcpyard.registry.entries import Entries
from mcpyard.web.api.agents import agent_routes
from mcpyard.web.api.approvals import approval_routes
from mcpyard.web.api.audit import audit_routes
from mcpyard.web.api.bundles import bundle_routes
from mcpyard.web.api.enabling import enabling_routes
from mcpyard.web.api.registry import registry_routes
from mcpyard.web.api.servers import server_routes
from mcpyard.web.api.tokens import token_routes
from mcpyard.web.api.traffic import traffic_routes
from mcpyard.web.api.trying import trying_routes
from mcpyard.web.page import InspectorPage
from mcpyard.web.routes import application

_PARTS = (
    trying_routes,
    token_routes,
    approval_routes,
    audit_routes,
    traffic_routes,
    agent_routes,
    enabling_routes,
    bundle_routes,
)


def api_application(hub: Runtime, page: InspectorPage) -> Starlette:
    registry = registry_routes(Entries(hub.database), hub.changes.catch_up)
    return application(
        [
            *registry,
            *server_routes(hub, page.target),
            *(route for part in _PARTS for route in part(hub)),
        ],
        hub,
    )
