"""A server as an ASGI application, alone or mounted in another."""

from collections.abc import Iterable

from mcpyard.core.call import Identity
from mcpyard.era.inbound.service import Service
from mcpyard.server.lifespan import Lifespan
from mcpyard.transport.http.app import McpApp
from mcpyard.transport.http.asgi import Receive, Request, Scope, Send
from mcpyard.transport.http.endpoint import Endpoint
from mcpyard.transport.http.guard import SiteGuard

_ANONYMOUS = Identity("anonymous")


def _identify(request: Request) -> Identity:
    """The caller is whoever the surrounding application's authentication found."""
    user = request.scope.get("user")
    if user is None or not getattr(user, "is_authenticated", False):
        return _ANONYMOUS
    try:
        return Identity(str(user.identity))
    except (AttributeError, NotImplementedError):
        return Identity(str(user.display_name))


def open_app(endpoint: Endpoint, allowed_hosts: Iterable[str]) -> McpApp:
    hosts = [allowed_hosts] if isinstance(allowed_hosts, str) else allowed_hosts
    guard = SiteGuard(hosts, "If it is yours, add it to the server's allowed hosts.")
    return McpApp(endpoint, guard, _identify)


class ServerApp:
    """A mounted application gets no lifespan events, so the first request starts the server."""

    def __init__(self, service: Service, lifespan: Lifespan, allowed_hosts: Iterable[str]) -> None:
        self._endpoint = Endpoint(service)
        self._app = open_app(self._endpoint, allowed_hosts)
        self._lifespan = lifespan

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            if not self._lifespan.ready:
                await self._lifespan.acquire()
            await self._app(scope, receive, send)
        elif scope["type"] == "lifespan":
            await self._live(receive, send)
        else:
            await send({"type": "websocket.close"})

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        try:
            await self._lifespan.acquire()
        except Exception as error:
            await send({"type": "lifespan.startup.failed", "message": repr(error)})
            raise
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await self._endpoint.drain(0)
        await self._lifespan.release()
        await send({"type": "lifespan.shutdown.complete"})
