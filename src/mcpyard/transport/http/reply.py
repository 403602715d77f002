"""The reply to one POST: plain JSON if it can be, an event stream once it has to be."""

import asyncio
from collections.abc import Callable

from mcpyard.transport.http.asgi import Request
from mcpyard.transport.http.streams import KEEP_ALIVE_SECONDS, EventStream

_TICK_SECONDS = 0.05
_TICKS_TO_WATCH = 2
_TICKS_TO_RESUMABLE = 10
_TICKS_TO_KEEP_ALIVE = int(KEEP_ALIVE_SECONDS / _TICK_SECONDS)


class Clock:
    """Ages the replies that have yet to start. A timer for each would be a tenth of a call."""

    def __init__(self) -> None:
        self.ages: dict[Reply, int] = {}
        self._loop: asyncio.AbstractEventLoop | None = None  # The one that a tick is due on.

    def add(self, reply: "Reply") -> None:
        self.ages[reply] = 0
        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.get_running_loop()
            self._loop.call_later(_TICK_SECONDS, self._tick, self._loop)

    def _tick(self, loop: asyncio.AbstractEventLoop) -> None:
        for reply, age in list(self.ages.items()):
            self.ages[reply] = age + 1
            reply.reached(age + 1)
        if self.ages:
            loop.call_later(_TICK_SECONDS, self._tick, loop)
        else:
            self._loop = None


class Reply:
    """A `MessageSink`. Most calls end before any of its tasks has to exist, which keeps them cheap.

    A stateless request passes `on_gone`, since a client that leaves cancels it. Its headers are
    held back as long as possible, since an error needs its own status. A session's request passes
    `open_stream`, and gets a stream early so that it can be resumed.
    """

    __slots__ = ("_clock", "_gone", "_on_gone", "_open", "_over", "_request", "_stream", "_writer")

    def __init__(
        self,
        request: Request,
        clock: Clock,
        open_stream: Callable[[], EventStream] = EventStream,
        on_gone: Callable[[], object] | None = None,
    ) -> None:
        self._request = request
        self._clock = clock
        self._open = open_stream
        self._on_gone = on_gone
        self._over = False
        self._stream: EventStream | None = None
        self._writer: asyncio.Task[None] | None = None
        self._gone: asyncio.Task[None] | None = None
        clock.add(self)

    @property
    def congested(self) -> bool:
        return self._stream is not None and self._stream.congested

    def send(self, data: bytes) -> None:
        if not self._over:
            self._start_stream().send(data)

    def reached(self, ticks: int) -> None:
        if ticks >= (_TICKS_TO_KEEP_ALIVE if self._on_gone else _TICKS_TO_RESUMABLE):
            self._start_stream()
        elif ticks == _TICKS_TO_WATCH and self._on_gone:
            self._watch()

    def _watch(self) -> asyncio.Task[None]:
        if self._gone is None:
            self._gone = asyncio.create_task(self._notice_departure())
        return self._gone

    async def _notice_departure(self) -> None:
        await self._request.disconnected()
        if self._on_gone and not self._over:
            self._on_gone()

    def _start_stream(self) -> EventStream:
        if self._stream is None:
            self._clock.ages.pop(self, None)
            self._stream = self._open()
            self._writer = asyncio.create_task(self._stream.write_to(self._request, self._watch()))
        return self._stream

    async def finish(self, response: bytes | None, status: int = 200) -> None:
        """None ends the reply without a response, as after a cancellation."""
        if response is None:
            self._start_stream()
        self._over = True
        if self._stream is None or self._writer is None:
            self._clock.ages.pop(self, None)
            await self._request.reply(status, response or b"")
            return
        if response is not None:
            self._stream.send(response)
        self._stream.end()
        await self._writer

    def close(self) -> None:
        self._over = True
        self._clock.ages.pop(self, None)
        if self._gone:
            self._gone.cancel()
            self._gone = None  # Its traceback leads back here, and the cycle would hold the memory.
        if self._stream and self._writer:
            self._stream.end()
            self._writer.cancel()
