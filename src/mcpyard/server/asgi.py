"""A server or a hub as an ASGI application, alone or mounted in another."""

import asyncio
import signal
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from types import FrameType
from typing import Any

from mcpyard.server.lifespan import Lifespan
from mcpyard.transport.http.asgi import App, Receive, Scope, Send
from mcpyard.transport.pipes import DRAIN_SECONDS

_STOP_ACCEPTING_SECONDS = 0.3  # Streams that ended any sooner would just be opened again.


class MountedApp:
    """A mounted application gets no lifespan events, so the first request starts the server."""

    def __init__(
        self, app: App, drain: Callable[[float], Awaitable[None]], lifespan: Lifespan
    ) -> None:
        self._app = app
        self._drain = drain
        self._lifespan = lifespan
        self._watcher: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            if not self._lifespan.ready:
                await self._lifespan.acquire()
            if self._watcher is None or self._watcher.done():
                self._watcher = asyncio.create_task(self._drain_on_signals())
            await self._app(scope, receive, send)
        elif scope["type"] == "lifespan":
            await self._live(receive, send)
        else:
            await send({"type": "websocket.close"})

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Give this to the surrounding application, to start and clean up along with it."""
        await self._lifespan.acquire()
        try:
            yield
        finally:
            if self._watcher:
                self._watcher.cancel()
            await self._drain(0)
            await self._lifespan.release()

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        stage = "startup"
        try:
            async with self.lifespan():
                await send({"type": "lifespan.startup.complete"})
                stage = "shutdown"
                await receive()
        except Exception as error:
            await send({"type": f"lifespan.{stage}.failed", "message": repr(error)})
            raise
        await send({"type": "lifespan.shutdown.complete"})

    async def _drain_on_signals(self) -> None:
        """ASGI announces a shutdown only once every response has ended, and streams never end."""
        stopping, loop = asyncio.Event(), asyncio.get_running_loop()
        with _overhearing_signals(
            lambda: loop.is_closed() or loop.call_soon_threadsafe(stopping.set)
        ):
            while await stopping.wait():
                stopping.clear()
                await asyncio.sleep(_STOP_ACCEPTING_SECONDS)
                await self._drain(DRAIN_SECONDS)


@contextmanager
def _overhearing_signals(callback: Callable[[], object]) -> Iterator[None]:
    """The handlers of the ASGI server go on working, and are put back afterwards."""
    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    theirs: dict[int, Any] = {n: h for n in numbers if callable(h := signal.getsignal(n))}

    def overhear(number: int, frame: FrameType | None) -> None:
        callback()
        theirs[number](number, frame)

    for number in theirs:
        signal.signal(number, overhear)
    try:
        yield
    finally:
        for number, handler in theirs.items():
            if signal.getsignal(number) is overhear:
                signal.signal(number, handler)
