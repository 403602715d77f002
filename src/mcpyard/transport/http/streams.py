"""Server-sent event streams: what waits to be written, and writing it."""

import asyncio
from collections import deque
from contextlib import suppress

from mcpyard.transport.http.asgi import Request
from mcpyard.wire import sse

KEEP_ALIVE_SECONDS = 15.0
MAX_UNREAD_BYTES = 4 * 1024 * 1024
_HISTORY_BYTES = 256 * 1024
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
)


class EventStream:
    """With a `name`, events get ids and the latest are kept, so that a client can resume."""

    def __init__(self, name: bytes | None = None, room: int = MAX_UNREAD_BYTES) -> None:
        self.name = name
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
    def size(self) -> int:
        return self.unread_bytes + self._history_bytes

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
        self.ended = True
        self._notify()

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
        if self.name is not None:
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
        try:
            with suppress(OSError):  # How some ASGI servers report a client that has left.
                await request.send(start)
                body = self._take() or sse.KEEP_ALIVE  # Proxies hold back headers without a body.
                while not self.exhausted and self._reader is me and not gone.done():
                    await request.send(
                        {"type": "http.response.body", "body": body, "more_body": True}
                    )
                    if not (self._unread or self.ended or gone.done()) and self._reader is me:
                        self._wake = loop.create_future()
                        await asyncio.wait([self._wake], timeout=KEEP_ALIVE_SECONDS)
                    if self._reader is not me or gone.done():
                        body = b""
                        break
                    body = self._take() or (b"" if self.ended else sse.KEEP_ALIVE)
                await request.send({"type": "http.response.body", "body": body})
        finally:
            if self._reader is me:
                self._reader = None

    async def serve(self, request: Request) -> None:
        gone = asyncio.ensure_future(request.disconnected())
        try:
            await self.write_to(request, gone)
        finally:
            gone.cancel()
