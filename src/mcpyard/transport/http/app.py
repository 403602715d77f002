"""The ASGI application around an endpoint: its guards and its paths."""

from collections.abc import Callable

from msgspec.structs import replace

from mcpyard.core.call import Identity
from mcpyard.transport.http.asgi import Disconnected, Receive, Refused, Request, Scope, Send
from mcpyard.transport.http.endpoint import Endpoint
from mcpyard.transport.http.guard import SiteGuard
from mcpyard.wire.errors import INVALID_REQUEST, MCPError

_PATHS = "MCP is served at /mcp, and at /sse for clients of HTTP+SSE."

Authenticate = Callable[[Request], Identity]
"""Raises `Refused` for a caller that may not come in."""


class McpApp:
    def __init__(self, endpoint: Endpoint, guard: SiteGuard, authenticate: Authenticate) -> None:
        self._endpoint = endpoint
        self._guard = guard
        self._authenticate = authenticate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive, send)
        try:
            self._guard.check(request)
            await self.route(request, request.path)
        except Refused as refusal:
            await request.reply(refusal.status, refusal.body, refusal.headers)
        except Disconnected:
            pass

    async def route(self, request: Request, path: str) -> None:
        door, _, part = path[1:].partition("/")
        if door not in ("mcp", "sse"):
            raise Refused(404, _PATHS)
        identity = self._authenticate(request)
        if part:
            identity = self._with_bundle(identity, part)
        if door == "mcp":
            await self._endpoint.streamable(request, identity)
        else:
            await self._endpoint.legacy_sse(request, identity)

    def _with_bundle(self, identity: Identity, bundle: str) -> Identity:
        find = self._endpoint.service.find_bundle
        try:
            if find is None:
                raise MCPError(_PATHS, INVALID_REQUEST)
            find(bundle)
        except MCPError as error:
            raise Refused(404, error) from None
        return replace(identity, bundle=bundle)
