"""Running a server as a program."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar

from mcpyard.transport import loop
from mcpyard.transport.memory import Serving
from mcpyard.transport.stdio import claim_stdio, serve_stdio

importing = ContextVar("importing", default=False)
"""True while a file is imported to find its server, which is then run in the way asked for."""


def run(name: str, serving: Serving, port: int | None, host: str, allowed: Iterable[str]) -> None:
    if importing.get():
        return
    with suppress(KeyboardInterrupt):
        if port is None:
            claim_stdio()
            loop.run(_on_stdio(serving))
        else:
            loop.run(_on_http(name, serving, port, host, allowed))


async def _on_stdio(serving: Serving) -> None:
    async with serving() as service:
        await serve_stdio(service)


async def _on_http(
    name: str, serving: Serving, port: int, host: str, allowed: Iterable[str]
) -> None:
    from mcpyard.server.asgi import open_app
    from mcpyard.transport.http.endpoint import Endpoint
    from mcpyard.transport.http.listener import bind, origin_of, serve_http

    with bind(host, port) as listening:
        async with serving() as service:
            endpoint = Endpoint(service)
            print(f"{name} is serving at {origin_of(listening)}/mcp", file=sys.stderr, flush=True)
            await serve_http(open_app(endpoint, allowed), listening, endpoint.drain)
