"""The hub's paths, and who may use each."""

import socket
from collections.abc import Coroutine
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from mcpyard.auth.resource import WELL_KNOWN
from mcpyard.core.call import Identity
from mcpyard.store.probe import WriteProbe
from mcpyard.transport.http.app import McpApp
from mcpyard.transport.http.asgi import App, Refused, Request
from mcpyard.transport.http.endpoint import Endpoint
from mcpyard.transport.http.guard import SiteGuard, is_loopback
from mcpyard.web.access import Access
from mcpyard.web.metrics import serve_metrics
from mcpyard.web.station import Station
from mcpyard.wire.fields import encode

if TYPE_CHECKING:
    from mcpyard.transport.http.tls import Certificate
    from mcpyard.web.replicas.peers import Peers

_API = ("/api/", "/v0.1/")


class Site(Struct):
    listening: socket.socket
    guard: SiteGuard
    owner_token: str
    is_open: bool = False  # MCP needs no token. The rest always does.
    log_file: Path | None = None  # Set for the background hub, which has no project of its own.
    is_private: bool = False  # The user's commands do not find it.
    certificate: "Certificate | None" = None
    advertised: str | None = None  # Where other replicas reach it, if not where it listens.


class HubApp(McpApp):
    def __init__(
        self, endpoint: Endpoint, site: Site, station: Station, origin: str, peers: "Peers | None"
    ) -> None:
        access = self._access = Access(station.hub, site.owner_token, origin, site.guard)
        super().__init__(
            endpoint, site.guard, access.identify_if_able if site.is_open else access.identify
        )
        self.probe = WriteProbe(station.hub.database)
        self._hub = station.hub
        self._station = station
        self._peers = peers

    @cached_property
    def _api(self) -> App:
        """Most hubs are never asked, and need not hold it in memory."""
        from mcpyard.web.api.application import api_application

        return api_application(self._station)

    def route(self, request: Request, path: str) -> Coroutine[Any, Any, None]:
        if path.startswith("/mcp"):
            return super().route(request, path)
        return self._route_others(request, path)

    async def _route_others(self, request: Request, path: str) -> None:
        if path.startswith(_API):
            await self._route_api(request, path)
        elif path in ("", "/inspector") or path.startswith("/inspector/"):
            await self._station.page.serve(request, path)
        elif path == "/metrics":
            await serve_metrics(self._station, request, await self._access.identify(request))
        elif path.startswith("/a2a/"):
            await self._station.agents.a2a(request, await self._access.identify(request))
        elif path.startswith(WELL_KNOWN) and self._access.provider:
            await self._access.provider.resource.describe(request)
        elif path == "/readyz" and self._hub.service.draining:
            await request.reply(503, b'{"status":"stopping"}')
        elif path == "/readyz" and (self._station.audit.fault or await self.probe.check()):
            await request.reply(503, b'{"status":"failing"}')
        elif path in ("/healthz", "/readyz"):
            proof = self._peers.proof_for(request) if self._peers else []
            await request.reply(200, b'{"status":"ok"}', proof)
        else:
            await super().route(request, path)

    async def _route_api(self, request: Request, path: str) -> None:
        is_read = request.scope["method"] in ("GET", "HEAD") and path.startswith("/v0.1/")
        if not (is_read and self._hub.config.settings.registry.public_reads):
            identity = self._station.page.signed_in(request)
            if identity is None:
                identity = await self._access.identify(request)
                if not is_read:
                    self._access.require_admin(identity)
            request.scope["identity"], request.scope["address"] = identity, _address(request)
        await self._api(request.scope, request.receive, request.send)

    def check_bundle(self, identity: Identity, bundle: str) -> None:
        self._access.require_bundle(identity, bundle)

    async def refuse(self, request: Request, refusal: Refused) -> None:
        if refusal.status in (401, 403):
            principal = request.identity.principal if request.identity else None
            self._station.audit.refused(principal, _address(request), request.path, refusal.reason)
        if provider := self._access.provider:
            refusal = provider.resource.challenge(refusal, request.path)
        if request.path.startswith(_API):
            await request.reply(refusal.status, encode({"error": refusal.reason}), refusal.headers)
        else:
            await super().refuse(request, refusal)

    async def aclose(self) -> None:
        await self.probe.close()
        await self._access.close()


def _address(request: Request) -> str:
    """A proxy on this machine is believed about its own client, whom it names last."""
    peer: str = (request.scope.get("client") or ("",))[0]
    forwarded = request.headers.get("x-forwarded-for") if is_loopback(peer) else None
    return forwarded.rpartition(",")[2].strip() if forwarded else peer
