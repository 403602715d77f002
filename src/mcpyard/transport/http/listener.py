"""Running an ASGI application on a socket until a signal comes."""

import asyncio
import errno
import signal
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import uvicorn

from mcpyard.transport.http.asgi import App
from mcpyard.transport.stdio import DRAIN_SECONDS
from mcpyard.wire.errors import MCPError

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 120  # Longer than any common client's, so that it is never we who hang up.


def bind(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise MCPError(
                f"Port {port} is in use. Stop what uses it, or choose another."
            ) from None
        raise MCPError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None


def origin_of(listening: socket.socket) -> str:
    """The address by which this machine reaches the socket."""
    host, port = listening.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)  # noqa: S104
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Server(uvicorn.Server):
    """uvicorn would wait for ever for open streams, and raise the signal again when done."""

    drain: Callable[[float], Awaitable[None]]
    draining: asyncio.Future[None] | None = None

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            with suppress(ValueError):  # Only the main thread gets signals.
                try:
                    loop.add_signal_handler(number, self._stop)
                except (NotImplementedError, RuntimeError):
                    signal.signal(number, lambda *_: loop.call_soon_threadsafe(self._stop))
        yield

    def _stop(self) -> None:
        if self.should_exit:  # A second signal means now.
            self.draining = asyncio.ensure_future(self.drain(0))
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self.drain(DRAIN_SECONDS)
        await super().shutdown(sockets)


async def serve_http(
    app: App, listening: socket.socket, drain: Callable[[float], Awaitable[None]]
) -> None:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http="httptools",
        ws="none",
        lifespan="off",
        access_log=False,
        log_config=None,
        log_level="error",
        proxy_headers=False,
        server_header=False,
        date_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=2,
    )
    server = _Server(config)
    server.drain = drain
    await server.serve([listening])
