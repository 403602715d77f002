"""The hub's paths."""

from mcpyard.transport.http.app import McpApp
from mcpyard.transport.http.asgi import Request


class HubApp(McpApp):
    async def route(self, request: Request, path: str) -> None:
        if path in ("/healthz", "/readyz"):
            await request.reply(200, b'{"status":"ok"}')
        else:
            await super().route(request, path)
