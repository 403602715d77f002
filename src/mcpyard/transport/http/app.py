"""The ASGI application around an endpoint: its guards and its paths."""

from collections.abc import Callable

from mcpyard.core.call import Identity
from mcpyard.transport.http.asgi import Disconnected, Receive, Refused, Request, Scope, Send
from mcpyard.transport.http.endpoint import Endpoint
from mcpyard.transport.http.guard import SiteGuard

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
        if path not in ("/mcp", "/sse"):
            raise Refused(404, "MCP is served at /mcp, and at /sse for clients of HTTP+SSE.")
        identity = self._authenticate(request)
        if path == "/mcp":
            await self._endpoint.streamable(request, identity)
        else:
            await self._endpoint.legacy_sse(request, identity)
