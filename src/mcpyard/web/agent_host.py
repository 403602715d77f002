"""The agents of a running hub. Their code is imported only if there are any."""

from typing import Self

from mcpyard.config.home import Home
from mcpyard.core.call import Identity
from mcpyard.hub.hub import Hub
from mcpyard.transport.http.asgi import Refused, Request


class AgentHost:
    def __init__(self, hub: Hub, home: Home) -> None:
        pass

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        pass

    async def a2a(self, request: Request, identity: Identity) -> None:
        raise Refused(404, "This hub has no agents.")
