"""The reply to one POST: plain JSON if it can be, an event stream once it has to be."""

import asyncio
from collections.abc import Callable

from mcpyard.transport.http.asgi import Request
from mcpyard.transport.http.streams import KEEP_ALIVE_SECONDS, EventStream

_WATCH_AFTER_SECONDS = 0.05
_RESUMABLE_AFTER_SECONDS = 0.5


class Reply:
    """An `Outlet`. Most calls end before any of its tasks has to exist, which keeps them cheap.

    A stateless request passes `on_gone`, since a client that leaves cancels it. Its headers are
    held back as long as possible, since an error needs its own status. A session's request passes
    `open_stream`, and gets a stream early so that it can be resumed.
    """

    __slots__ = ("_gone", "_on_gone", "_open", "_request", "_stream", "_timer", "_writer")

    def __init__(
        self,
        request: Request,
        open_stream: Callable[[], EventStream] = EventStream,
        on_gone: Callable[[], object] | None = None,
    ) -> None:
        self._request = request
        self._open = open_stream
        self._on_gone = on_gone
        self._stream: EventStream | None = None
        self._writer: asyncio.Task[None] | None = None
        self._gone: asyncio.Task[None] | None = None
        later = asyncio.get_running_loop().call_later
        self._timer: asyncio.TimerHandle | None
        if on_gone:
            self._timer = later(_WATCH_AFTER_SECONDS, self._wait_longer)
        else:
            self._timer = later(_RESUMABLE_AFTER_SECONDS, self._start_stream)

    @property
    def congested(self) -> bool:
        return self._stream is not None and self._stream.congested

    def send(self, data: bytes) -> None:
        if self._timer is not None:  # Otherwise the reply is over.
            self._start_stream().send(data)

    def _wait_longer(self) -> None:
        self._watch()
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._start_stream)

    def _watch(self) -> asyncio.Task[None]:
        if self._gone is None:
            self._gone = asyncio.create_task(self._notice_departure())
        return self._gone

    async def _notice_departure(self) -> None:
        await self._request.disconnected()
        if self._on_gone and self._timer is not None:
            self._on_gone()

    def _start_stream(self) -> EventStream:
        if self._stream is None:
            self._stream = self._open()
            self._writer = asyncio.create_task(self._stream.write_to(self._request, self._watch()))
        return self._stream

    async def finish(self, response: bytes | None, status: int = 200) -> None:
        """None ends the reply without a response, as after a cancellation."""
        if response is None:
            self._start_stream()
        self._stop_timer()
        if self._stream is None or self._writer is None:
            await self._request.reply(status, response or b"")
            return
        if response is not None:
            self._stream.send(response)
        self._stream.end()
        await self._writer

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def close(self) -> None:
        self._stop_timer()
        if self._stream:
            self._stream.end()
        for task in (self._gone, self._writer):
            if task:
                task.cancel()
