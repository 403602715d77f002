"""The ASGI application around an endpoint: its guards and its paths."""

import asyncio
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from mcpyard.core.caller import Identity
from mcpyard.transport.http.asgi import Disconnected, HttpError, Receive, Request, Scope, Send
from mcpyard.transport.http.endpoint import Endpoint
from mcpyard.transport.http.guard import SiteGuard

PATHS = "MCP is served at /mcp, and at /sse for clients of HTTP+SSE."

Authenticate = Callable[[Request], Awaitable[Identity]]
"""Raises `HttpError` for a caller that may not come in."""


class McpApp:
    def __init__(self, endpoint: Endpoint, guard: SiteGuard, authenticate: Authenticate) -> None:
        self._endpoint = endpoint
        self._guard = guard
        self._authenticate = authenticate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive, send)
        try:
            try:
                self._guard.check(request)
                await self.route(request, request.path)
            except asyncio.CancelledError:
                if request.hold is None or request.hold.refusal is None:
                    raise
                await request.hold.wind_up()
            finally:
                if request.hold:
                    request.hold.release()
        except HttpError as refusal:
            await self.refuse(request, refusal)
        except Disconnected:
            pass

    async def refuse(self, request: Request, refusal: HttpError) -> None:
        await request.reply(refusal.status, refusal.body, refusal.headers)

    async def route(self, request: Request, path: str) -> None:
        kind, _, part = path[1:].partition("/")
        if kind not in ("mcp", "sse"):
            raise HttpError(404, PATHS)
        identity = request.identity = await self._authenticate(request)
        if part:
            self.check_bundle(identity, part)
            identity = replace(identity, bundle=part)
        if kind == "mcp":
            await self._endpoint.streamable(request, identity)
        else:
            await self._endpoint.legacy_sse(request, identity)

    def check_bundle(self, identity: Identity, bundle: str) -> None:
        """Only a hub has any."""
        raise HttpError(404, PATHS)
