"""What is open on the strength of one token, so that it can be ended with the token."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import suppress
from typing import Any

from mcpyard.transport.http.asgi import HttpError, Request
from mcpyard.wire import sse
from mcpyard.wire.jsonrpc import RequestId

_LONGEST_TIMER = 30.0  # Timers stand still while a machine sleeps, and an expiry does not.


class Lease:
    def __init__(self, expires: float = math.inf, on_expiry: Callable[[], None] = lambda: None):
        """`expires` is in seconds since the epoch."""
        self.expires = expires
        self.holds: set[Hold] = set()
        self.sessions: set[Callable[[], None]] = set()  # Each ends one.
        self.on_expiry = on_expiry
        self._timer: asyncio.TimerHandle | None = None

    def hold(self, request: Request) -> None:
        """From the request's own task, which is the one that gets cancelled."""
        request.hold = Hold(self, request)
        self.add(request.hold)

    def add(self, hold: "Hold") -> None:
        hold.lease.holds.discard(hold)
        hold.lease = self
        self.holds.add(hold)
        if self._timer is None and self.expires != math.inf:
            self._set_timer()

    def _set_timer(self) -> None:
        delay = min(self.expires - time.time(), _LONGEST_TIMER)
        self._timer = asyncio.get_running_loop().call_later(delay, self._check_time)

    def _check_time(self) -> None:
        self._timer = None
        if time.time() >= self.expires:
            self.on_expiry()
        else:
            self._set_timer()

    def forget_expiry(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def end_streams(self, refusal: HttpError) -> None:
        """Calls finish and sessions stay, for a client that will come back with a good token."""
        for hold in [hold for hold in self.holds if hold.is_endless]:
            hold.cut(refusal)

    def end(self, refusal: HttpError) -> None:
        self.forget_expiry()
        for hold in list(self.holds):
            hold.cut(refusal)
        for end_session in list(self.sessions):
            end_session()


class Hold:
    """One request under a lease."""

    __slots__ = ("_send", "_sent", "_task", "awaited", "is_endless", "lease", "refusal")

    def __init__(self, lease: Lease, request: Request) -> None:
        task = asyncio.current_task()
        assert task is not None
        self.lease = lease
        self.is_endless: bool = request.scope["method"] == "GET"
        self.awaited: RequestId | None = None  # The call whose response the client waits for.
        self.refusal: HttpError | None = None  # Why it was cut off.
        self._task = task
        self._sent: MutableMapping[str, Any] | None = None
        self._send, request.send = request.send, self._note

    def _note(self, event: MutableMapping[str, Any]) -> Awaitable[None]:
        self._sent = event
        return self._send(event)

    def release(self) -> None:
        self.lease.holds.discard(self)

    def cut(self, refusal: HttpError) -> None:
        self.release()
        self.refusal = refusal
        self._task.cancel()

    async def wind_up(self) -> None:
        """After the cut: closes a response that has begun, or raises the refusal."""
        assert self.refusal is not None
        while self._task.uncancel():
            pass
        refusal, sent = self.refusal.answering(self.awaited), self._sent
        if sent is None:
            raise refusal
        if sent["type"] == "http.response.start" or sent.get("more_body"):
            last = b"" if self.awaited is None else sse.frame(refusal.body)
            with suppress(OSError, RuntimeError):  # The cut may have come in the middle of a send.
                await self._send({"type": "http.response.body", "body": last})
