"""Server-sent event streams: what waits to be written, and writing it."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from mcpyard.transport.http.asgi import Request
from mcpyard.transport.http.retention import Retention
from mcpyard.wire import sse

KEEP_ALIVE_SECONDS = 15.0
MAX_UNREAD_BYTES = 4 * 1024 * 1024
_HISTORY_BYTES = 256 * 1024
_WRITE_BYTES = 256 * 1024
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
)


class EventStream:
    """With a `name`, events get ids. With a `retention` the latest are kept, for resuming it."""

    def __init__(
        self,
        name: bytes | None = None,
        room: int = MAX_UNREAD_BYTES,
        retention: Retention | None = None,
        on_forgotten: Callable[[], object] = lambda: None,
    ) -> None:
        self.name = name
        self._retention = retention
        self._on_forgotten = on_forgotten
        self._cut_off = False  # Whether the last write is known not to have arrived whole.
        self._room = room
        self.ended = False
        self.unread_bytes = 0
        self._unread: deque[tuple[int, bytes]] = deque()
        self._history: deque[tuple[int, bytes]] = deque()
        self._history_bytes = 0
        self._last_number = 0
        self._wake: asyncio.Future[None] | None = None
        self._reader: object = None

    @property
    def congested(self) -> bool:
        return self.unread_bytes > self._room

    @property
    def attached(self) -> bool:
        return self._reader is not None

    @property
    def exhausted(self) -> bool:
        return self.ended and not self._unread

    def send(self, data: bytes, kind: bytes = b"message") -> None:
        if self.ended:
            return
        while self._history_bytes > _HISTORY_BYTES and len(self._history) > 1:
            self._history_bytes -= len(self._history.popleft()[1])
        self._last_number += 1
        event_id = None if self.name is None else b"%s-%d" % (self.name, self._last_number)
        frame = sse.frame(data, name=kind, event_id=event_id)
        self._unread.append((self._last_number, frame))
        self.unread_bytes += len(frame)
        self._notify()

    def end(self) -> None:
        if not self.ended:
            self.ended = True
            self._notify()
            if not self.attached:
                self._retain()

    def _retain(self) -> None:
        """Only while nothing is being written: a slow reader's connection may yet break."""
        if self._retention:
            unsent = self.unread_bytes if self.ended else 0
            sent = not (unsent or self._cut_off)
            self._retention.keep(self, self._history_bytes + unsent, sent=sent)

    def forget(self) -> None:
        self._history.clear()
        self._history_bytes = 0
        if self.ended and not self.attached:
            self._on_forgotten()

    def release(self) -> None:
        """Nobody can come back for it any more."""
        if self._retention:
            self._retention.discard(self)
        self._retention = None
        self.forget()

    def rewind(self, last_seen: int) -> None:
        while self._history and self._history[-1][0] > last_seen:
            event = self._history.pop()
            self._unread.appendleft(event)
            self._history_bytes -= len(event[1])
            self.unread_bytes += len(event[1])

    def _notify(self) -> None:
        if self._wake is not None and not self._wake.done():
            self._wake.set_result(None)

    def _take(self) -> bytes:
        frames = b"".join(frame for _, frame in self._unread)
        if self._retention and frames:
            self._retention.discard(self)
            self._history.extend(self._unread)
            self._history_bytes += self.unread_bytes
        self._unread.clear()
        self.unread_bytes = 0
        return frames

    async def write_to(self, request: Request, gone: asyncio.Future[None]) -> None:
        """Write until the stream ends, the client is `gone`, or a newer reader takes over."""
        loop = asyncio.get_running_loop()
        me = self._reader = object()
        self._notify()
        gone.add_done_callback(lambda _: self._notify())
        start = {"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]}

        def is_wanted() -> bool:
            return self._reader is me and not gone.done()

        try:
            with suppress(OSError):  # How some ASGI servers report a client that has left.
                await request.send(start)
                while is_wanted():
                    await self._write_unread(request, is_wanted)
                    if self.exhausted:
                        break
                    if not self._unread and is_wanted():
                        self._wake = loop.create_future()
                        await asyncio.wait([self._wake], timeout=KEEP_ALIVE_SECONDS)
                        if self.exhausted:
                            break
                await request.send({"type": "http.response.body", "body": b""})
        finally:
            if self._reader is me:
                self._reader = None
                self._retain()

    async def _write_unread(self, request: Request, is_wanted: Callable[[], bool]) -> None:
        """In pieces, each of which waits for the last. That shows whether the client took it."""
        frames = self._take()
        # Proxies hold back headers that have no body, and hang up on silence.
        body, self._cut_off = frames or sse.KEEP_ALIVE, bool(frames)
        for start in range(0, len(body), _WRITE_BYTES):
            if start:
                await asyncio.sleep(0)
            if not is_wanted():
                return
            piece = body[start : start + _WRITE_BYTES]
            await request.send({"type": "http.response.body", "body": piece, "more_body": True})
        if frames and is_wanted():
            self._cut_off = False
            self._retain()

    async def serve(self, request: Request) -> None:
        gone = asyncio.ensure_future(request.disconnected())
        try:
            await self.write_to(request, gone)
        finally:
            gone.cancel()
