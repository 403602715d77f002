"""Running a server as a program."""

import asyncio
import sys
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path

from msgspec import Struct

from mcpyard.server.threads import Workers
from mcpyard.server.users import Auth
from mcpyard.transport import loop
from mcpyard.transport.memory import Serving
from mcpyard.transport.stdio import claim_stdio, serve_stdio

importing = ContextVar("importing", default=False)
"""True while a file is imported to find its server, which is then run in the way asked for."""


class HttpServing(Struct):
    host: str
    port: int
    allowed_hosts: Iterable[str]
    auth: Auth | None
    tls_cert: str | Path | None
    tls_key: str | Path | None


def run(name: str, serving: Serving, http: HttpServing | None) -> None:
    if importing.get():
        return
    with suppress(KeyboardInterrupt):
        if http is None:
            claim_stdio()
            loop.run(_with_daemon_threads(_on_stdio(serving)))
        else:
            loop.run(_with_daemon_threads(_on_http(name, serving, http)))


async def _with_daemon_threads(main: Awaitable[None]) -> None:
    """So that a tool that blocks in `asyncio.to_thread` cannot keep the program alive either."""
    asyncio.get_running_loop().set_default_executor(Workers())
    await main


async def _on_stdio(serving: Serving) -> None:
    async with serving() as service:
        await serve_stdio(service)


async def _on_http(name: str, serving: Serving, http: HttpServing) -> None:
    from mcpyard.server.admission import guarded_app
    from mcpyard.transport.http.endpoint import Endpoint
    from mcpyard.transport.http.guard import is_loopback
    from mcpyard.transport.http.listener import HttpServer, bind, certificate_in, origin_of

    certificate = certificate_in(http.tls_cert, http.tls_key)
    hosts = [*http.allowed_hosts, *(certificate.names if certificate else ())]
    with bind(http.host, http.port) as listening:
        origin = origin_of(listening, certificate)
        news = f"{name} is serving at {origin}/mcp"
        if http.auth is None and not is_loopback(listening.getsockname()[0]):
            news += f"\nAnyone who can reach {http.host} may use it, since it has no `auth`."
        async with serving() as service:
            endpoint = Endpoint(service)
            app = guarded_app(endpoint, hosts, http.auth, origin)
            server = HttpServer(app, endpoint.drain, certificate)
            await server.serve_on(listening, lambda: print(news, file=sys.stderr, flush=True))
