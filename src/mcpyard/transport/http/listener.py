"""Running an ASGI application on a socket until a signal comes."""

import asyncio
import errno
import gc
import signal
import socket
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import uvicorn

from mcpyard.transport.http.asgi import App
from mcpyard.transport.pipes import DRAIN_SECONDS
from mcpyard.wire.errors import MCPError

_BACKLOG = 2048
_OPEN_FILES = 32_768
_YOUNG_OBJECTS = 10_000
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


def _allow_many_connections() -> None:
    """The usual limit on open files is 1024, and on macOS 256."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


class HttpServer(uvicorn.Server):
    """uvicorn alone would wait for ever for open streams, and raise the signal again when done."""

    def __init__(self, app: App, drain: Callable[[float], Awaitable[None]]) -> None:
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
        super().__init__(config)
        self._drain = drain
        self._hurried: asyncio.Future[None] | None = None

    async def serve_on(self, listening: socket.socket, on_ready: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            with suppress(ValueError):  # Only the main thread gets signals.
                try:
                    loop.add_signal_handler(number, self.stop)
                except (NotImplementedError, RuntimeError):
                    signal.signal(number, lambda *_: loop.call_soon_threadsafe(self.stop))
        # A few dozen requests in flight would otherwise set off a collection that frees nothing.
        gc.set_threshold(_YOUNG_OBJECTS)
        _allow_many_connections()
        on_ready()
        await self.serve([listening])

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    def stop(self) -> None:
        """Asked a second time, it no longer waits for calls."""
        if self.should_exit:
            self._hurried = asyncio.ensure_future(self._drain(0))
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._drain(DRAIN_SECONDS)
        await super().shutdown(sockets)


async def serve_http(
    app: App,
    listening: socket.socket,
    drain: Callable[[float], Awaitable[None]],
    on_ready: Callable[[], None] = lambda: None,
) -> None:
    await HttpServer(app, drain).serve_on(listening, on_ready)
