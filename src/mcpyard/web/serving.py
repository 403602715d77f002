"""Running the hub as a program: over HTTP with the local door beside it, or on stdio."""

import asyncio
import os
from collections.abc import Callable
from contextlib import aclosing, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from mcpyard.config.running import RunningHub, announced
from mcpyard.core.call import OWNER
from mcpyard.hub.hub import Hub
from mcpyard.hub.status import statuses
from mcpyard.store.database import StoreError
from mcpyard.transport.http.endpoint import Endpoint
from mcpyard.transport.local import LocalDoor
from mcpyard.transport.stdio import serve_stdio
from mcpyard.version import VERSION
from mcpyard.web.access import admit_newcomer
from mcpyard.web.app import HubApp, Site
from mcpyard.web.station import Station

if TYPE_CHECKING:
    from mcpyard.web.replicas.peers import Peers


async def run_on_stdio(station: Station, bundle: str | None) -> None:
    station.agents.takes_queue = False
    async with station.running(open_own=True):
        if bundle is not None:
            station.hub.bundle(bundle)
        await serve_stdio(station.hub.service, replace(OWNER, bundle=bundle))


async def run_on_http(station: Station, site: Site, greet: Callable[[str, bool], None]) -> None:
    """`greet` gets the origin, and whether this is the hub that the user's commands will find."""
    from mcpyard.transport.http.listener import HttpServer, bind, origin_of

    hub, source = station.hub, station.source
    station.agents.takes_queue = not site.is_private
    origin = origin_of(site.listening, site.certificate)
    # This machine's commands may neither reach the certificate's name nor trust its signer.
    plain = bind("127.0.0.1", 0) if site.certificate else None
    local_origin = origin_of(plain or site.listening)
    endpoint, peers = _endpoint(hub)

    async def status() -> dict[str, object]:
        return {
            "url": f"{origin}/mcp",
            "pid": os.getpid(),
            "version": VERSION,
            "config": hub.config.path and str(hub.config.path),
            "configError": source.fault and source.fault.message,
            "database": hub.database.name,
            "databaseError": app.probe.fault and await app.probe.check(),
            "auditError": station.audit.fault,
            "log": site.log_file and str(site.log_file),
            "joined": door.joined,
            "servers": statuses(hub),
        }

    async def refresh() -> None:
        with suppress(StoreError):  # The command that asks has met it too, and reports it.
            await hub.changes.catch_up()

    async def stop() -> None:
        server.stop()

    async def link() -> str:
        return station.page.link(local_origin)

    async def drain(seconds: float) -> None:
        station.stopping.set()
        await asyncio.gather(endpoint.drain(seconds), door.drain(seconds))

    app = HubApp(endpoint, site, station, origin, peers)
    server: HttpServer = HttpServer(app, drain, site.certificate)
    door: LocalDoor = LocalDoor(
        hub.service, {"status": status, "refresh": refresh, "stop": stop, "link": link}
    )
    record = RunningHub(local_origin, os.getpid(), await door.open(), door.secret)
    announcing = nullcontext(False) if site.is_private else announced(station.home, record)
    async with announcing as is_the_one:
        if site.log_file and not is_the_one:
            return
        async with (
            station.running(open_own=site.log_file is None),
            aclosing(app),
            peers.joined(site.advertised or _own_url(site)) if peers else nullcontext(),
        ):
            await server.serve_on(site.listening, lambda: greet(origin, is_the_one), plain)


def _endpoint(hub: Hub) -> tuple[Endpoint, "Peers | None"]:
    def timeout() -> float:
        return hub.config.settings.session_timeout

    admit = partial(admit_newcomer, hub)
    if not hub.database.is_shared:
        return Endpoint(hub.service, timeout, admit), None
    from mcpyard.web.replicas.peers import Peers
    from mcpyard.web.replicas.relay import RelayingEndpoint

    peers = Peers(hub)
    return RelayingEndpoint(hub.service, timeout, admit, peers), peers


def _own_url(site: Site) -> str:
    host, port = site.listening.getsockname()[:2]
    scheme = "https" if site.certificate else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"
