"""Running the hub as a program: over HTTP with the local door beside it, or on stdio."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from msgspec.structs import replace

from mcpyard.config.home import Home
from mcpyard.config.running import RunningHub, announced
from mcpyard.core.background import Background
from mcpyard.core.call import OWNER
from mcpyard.hub.hub import Hub
from mcpyard.hub.reloading import Source
from mcpyard.hub.status import statuses
from mcpyard.store.database import StoreError
from mcpyard.transport.http.endpoint import Endpoint
from mcpyard.transport.local import LocalDoor
from mcpyard.transport.stdio import serve_stdio
from mcpyard.version import VERSION
from mcpyard.web.app import HubApp, Site


@asynccontextmanager
async def _running(hub: Hub, source: Source, *, open_own: bool) -> AsyncIterator[None]:
    background = Background()
    async with hub:
        if open_own:
            background.spawn(hub.open(hub.own_scope))
        background.spawn(source.follow(hub))
        try:
            yield
        finally:
            await background.close()


async def run_on_stdio(hub: Hub, source: Source, bundle: str | None) -> None:
    async with _running(hub, source, open_own=True):
        if bundle is not None:
            hub.bundle(bundle)
        await serve_stdio(hub.service, replace(OWNER, bundle=bundle))


async def run_on_http(
    hub: Hub, source: Source, home: Home, site: Site, greet: Callable[[str, bool], None]
) -> None:
    """`greet` gets the origin, and whether this is the hub that the user's commands will find."""
    from mcpyard.transport.http.listener import HttpServer, origin_of

    origin = origin_of(site.listening)
    endpoint = Endpoint(hub.service, lambda: hub.config.settings.session_timeout)

    async def status() -> dict[str, object]:
        return {
            "url": f"{origin}/mcp",
            "pid": os.getpid(),
            "version": VERSION,
            "config": hub.config.path and str(hub.config.path),
            "configError": source.fault and source.fault.message,
            "log": site.log_file and str(site.log_file),
            "joined": door.joined,
            "servers": statuses(hub),
        }

    async def refresh() -> None:
        with suppress(StoreError):  # The command that asks has met it too, and reports it.
            await source.refresh(hub)

    async def stop() -> None:
        server.stop()

    async def drain(seconds: float) -> None:
        await asyncio.gather(endpoint.drain(seconds), door.drain(seconds))

    server: HttpServer = HttpServer(HubApp(endpoint, site, hub, source), drain)
    door: LocalDoor = LocalDoor(hub.service, {"status": status, "refresh": refresh, "stop": stop})
    record = RunningHub(origin, os.getpid(), await door.open(), door.secret)
    with announced(home, record) as is_the_one:
        if site.log_file and not is_the_one:
            return
        async with _running(hub, source, open_own=site.log_file is None):
            await server.serve_on(site.listening, lambda: greet(origin, is_the_one))
