"""The hub's paths, and who may use each."""

import socket
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from mcpyard.transport.http.app import Authenticate, McpApp
from mcpyard.transport.http.asgi import App, Refused, Request
from mcpyard.transport.http.endpoint import Endpoint
from mcpyard.transport.http.guard import SiteGuard
from mcpyard.web.metrics import serve_metrics
from mcpyard.web.station import Station
from mcpyard.wire.fields import encode


class Site(Struct):
    listening: socket.socket
    guard: SiteGuard
    authenticate: Authenticate  # For MCP, which may be left open.
    authenticate_admin: Authenticate  # For the rest, which never is.
    log_file: Path | None  # Set for the background hub, which has no project of its own.


class HubApp(McpApp):
    def __init__(self, endpoint: Endpoint, site: Site, station: Station) -> None:
        super().__init__(endpoint, site.guard, site.authenticate)
        self._site = site
        self._hub = station.hub
        self._station = station

    @cached_property
    def _api(self) -> App:
        """Most hubs are never asked, and need not hold it in memory."""
        from mcpyard.web.api.application import api_application

        return api_application(self._station)

    async def route(self, request: Request, path: str) -> None:
        if path.startswith(("/api/", "/v0.1/")):
            await self._route_api(request, path)
        elif path in ("", "/inspector") or path.startswith("/inspector/"):
            await self._station.page.serve(request, path)
        elif path == "/metrics":
            await serve_metrics(self._station, request, self._site.authenticate_admin(request))
        elif path.startswith("/a2a/"):
            await self._station.agents.a2a(request, self._site.authenticate_admin(request))
        elif path == "/readyz" and self._hub.service.draining:
            await request.reply(503, b'{"status":"stopping"}')
        elif path in ("/healthz", "/readyz"):
            await request.reply(200, b'{"status":"ok"}')
        else:
            await super().route(request, path)

    async def _route_api(self, request: Request, path: str) -> None:
        is_read = request.scope["method"] in ("GET", "HEAD") and path.startswith("/v0.1/")
        try:
            if not (is_read and self._hub.config.settings.registry.public_reads):
                identity = self._station.page.signed_in(request)
                request.scope["identity"] = identity or self._site.authenticate_admin(request)
        except Refused as refusal:
            await request.reply(refusal.status, encode({"error": refusal.reason}), refusal.headers)
        else:
            await self._api(request.scope, request.receive, request.send)
