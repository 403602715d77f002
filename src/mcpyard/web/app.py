"""The hub's paths."""

from functools import cached_property

import msgspec

from mcpyard.auth.owner import OwnerCheck, owner_token
from mcpyard.config.home import Home
from mcpyard.hub.hub import Hub
from mcpyard.hub.reloading import Source
from mcpyard.transport.http.app import Authenticate, McpApp
from mcpyard.transport.http.asgi import App, Refused, Request
from mcpyard.transport.http.endpoint import Endpoint
from mcpyard.transport.http.guard import SiteGuard
from mcpyard.wire.errors import ConfigError


class RestDoor:
    """Asks for the owner's token even where the MCP endpoints do not."""

    def __init__(self, hub: Hub, source: Source, home: Home) -> None:
        self._hub = hub
        self._source = source
        self._home = home

    @cached_property
    def _check_owner(self) -> OwnerCheck:
        return OwnerCheck(owner_token(self._home))

    @cached_property
    def _app(self) -> App:
        """Imported on first use, since most hubs never get such a request."""
        from mcpyard.web.rest import rest_app

        return rest_app(self._hub, self._source)

    async def enter(self, request: Request, path: str) -> None:
        is_read = path.startswith("/v0.1/") and request.scope["method"] in ("GET", "HEAD")
        try:
            if not (is_read and self._hub.config.settings.registry.public_reads):
                self._check_owner(request)
        except Refused as refusal:
            reason = msgspec.json.decode(refusal.body)["error"]["message"]
            await request.reply(refusal.status, _problem(reason), refusal.headers)
        except ConfigError:
            await request.reply(503, _problem("The hub has no token. `mcpyard token` says why."))
        else:
            await self._app({**request.scope, "path": path}, request.receive, request.send)


def _problem(reason: str) -> bytes:
    return msgspec.json.encode({"error": reason})


class HubApp(McpApp):
    def __init__(
        self, endpoint: Endpoint, guard: SiteGuard, authenticate: Authenticate, rest: RestDoor
    ) -> None:
        super().__init__(endpoint, guard, authenticate)
        self._rest = rest

    async def route(self, request: Request, path: str) -> None:
        if path in ("/healthz", "/readyz"):
            await request.reply(200, b'{"status":"ok"}')
        elif path.startswith(("/v0.1/", "/api/")):
            await self._rest.enter(request, path)
        else:
            await super().route(request, path)
