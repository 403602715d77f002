"""The inspector's page, and signing in to it."""

from mcpyard.core.call import Identity
from mcpyard.transport.http.asgi import Refused, Request


class Page:
    def greeting(self, origin: str) -> str:
        """A line for whoever started the hub."""
        return ""

    async def serve(self, request: Request, path: str) -> None:
        """For `/` and everything under `/inspector`, with no token."""
        raise Refused(404, "MCP is served at /mcp, and at /sse for clients of HTTP+SSE.")

    def signed_in(self, request: Request) -> Identity | None:
        return None
