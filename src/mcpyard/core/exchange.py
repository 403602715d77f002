"""The one record of a client's message and all that came of it.

Transports add the bytes that crossed, and a hub adds what it decided. The audit log, the traffic
capture, metrics and replay all read it.
"""

import asyncio
from collections.abc import Callable, Sequence
from time import perf_counter, time
from typing import Any, Literal

from msgspec import Struct

from mcpyard.core.caller import Identity
from mcpyard.wire.fields import Fields

Verdict = Literal["running", "ok", "error", "failed", "refused", "asked", "cancelled"]
"""`error` is a tool's own, `failed` a protocol error, and `refused` what was not forwarded."""

Direction = Literal["fromClient", "toServer", "fromServer", "toClient"]
Frame = tuple[float, Direction, bytes, int]
"""Seconds since the exchange began, the direction, the bytes that are kept, and their full size."""

FAULTS = ("error", "failed", "refused")
LONGEST_NAME = 2048
MAX_FRAMES = 500
_FRAME_OVERHEAD = 190  # What Python needs to hold one, beyond its bytes.
_OWN_OVERHEAD = 500
_HEAD_BYTES = 2048
_LONGEST_LABEL = 100


class Tap:
    """Where a service's exchanges go. This one keeps none, and only shows messages to `echo`."""

    def __init__(self, echo: Callable[[str, bytes], None] | None = None) -> None:
        self.echo = echo
        self.is_paused = False  # No messages are to be taken down just now.
        self.held = 0  # The size of all the exchanges that have not been released.
        self.room = 0  # The size that one may reach. Beyond it, only the heads of messages count.

    def begin(
        self,
        identity: Identity,
        client: str | None,
        revision: str | None,
        data: bytes,
        direction: Direction = "fromClient",
    ) -> "Exchange":
        exchange = Exchange.of(identity, client, revision)
        self.keep(exchange, direction, data)
        return exchange

    def keep(self, exchange: "Exchange", direction: Direction, data: bytes) -> None:
        exchange.tap = self
        self.held += _OWN_OVERHEAD
        exchange.add(direction, data)
        self.began(exchange)

    def began(self, exchange: "Exchange") -> None:
        pass

    def changed(self, exchange: "Exchange") -> None:
        pass


class Exchange(Struct, gc=False, array_like=True):
    """Once ended it refers to no call or connection, so keeping it keeps nothing else alive.

    A client with a session sends one message for all the rounds of a call, so an exchange may have
    several. A stateless client's rounds are exchanges of their own, which share an `id`.
    """

    tap: Tap | None  # None if no messages are taken down, or no longer.
    principal: str
    bundle: str | None
    client: str | None
    revision: str | None
    began: float  # Seconds since the epoch.
    tick: float  # The same moment on the clock that durations are measured by.
    frames: list[Frame]
    size: int = _OWN_OVERHEAD
    dropped: int = 0  # Messages beyond MAX_FRAMES.
    seconds: float | None = None  # None while the client waits.
    ending: Literal["answered", "failed", "cancelled"] = "answered"
    server_revision: str | None = None
    number: int = 0  # Its place in the capture.
    rebuilt: bool = False  # Its client's messages crossed no wire, or were not taken down.
    # The rest is filled in by a hub, for a request that reaches its pipeline.
    id: str = ""
    method: str | None = None
    stands_for: str | None = None  # The method that it came to, if it calls one of the hub's tools.
    server: str | None = None
    target: str | None = None  # That server's own name for the tool, prompt or resource.
    server_seconds: float = 0.0
    notes: Sequence[str] = ()  # What the hub changed or decided, in words.
    # These are of the latest round.
    round: int = 0
    round_tick: float = 0.0
    earlier_notes: int = 0
    verdict: Verdict | None = None
    forwarded: tuple[str, Fields] | None = None  # The method and parameters that the server got.
    continues: asyncio.Task[Any] | None = None  # The client has a handle, and this is the work.

    @classmethod
    def of(
        cls, identity: Identity, client: str | None = None, revision: str | None = None
    ) -> "Exchange":
        who, bundle = identity.principal, identity.bundle
        return cls(None, who, bundle, client, revision, time(), perf_counter(), [])

    @property
    def is_running(self) -> bool:
        return self.seconds is None or self.verdict == "running"

    @property
    def round_began(self) -> float:
        return self.began + self.round_tick - self.tick

    def note(self, text: str) -> None:
        self.notes = (*self.notes, text)

    def add(self, direction: Direction, data: bytes) -> None:
        tap = self.tap
        if tap is None:
            return
        if tap.echo and direction in ("fromClient", "toClient"):
            tap.echo("client ->" if direction == "fromClient" else "client <-", data)
        frames, length = self.frames, len(data)
        if len(frames) >= MAX_FRAMES:  # The start and the end tell the most.
            self.dropped += 1
            freed = len(frames.pop(MAX_FRAMES // 2)[2]) + _FRAME_OVERHEAD
            self.size -= freed
            tap.held -= freed
        if self.size + length > tap.room:
            data = data[:_HEAD_BYTES]
        frames.append((perf_counter() - self.tick, direction, data, length))
        size = len(data) + _FRAME_OVERHEAD
        self.size += size
        tap.held += size

    def end(self, response: bytes | None = None, *, failed: bool = False) -> None:
        if response is not None:
            self.add("toClient", response)
        if failed:
            self.ending = "failed"
        self.seconds = perf_counter() - self.tick
        if self.tap:
            self.tap.changed(self)

    def cancel(self) -> None:
        self.ending = "cancelled"
        self.end()

    def release(self) -> None:
        if self.tap:
            self.tap.held -= self.size
            self.tap = None


class Event(Struct):
    """Something for the audit log that is no request: an approval, or a changed definition."""

    kind: Literal["approval", "definition", "admin"]
    principal: str
    subject: str  # SERVER__NAME
    outcome: str
    details: dict[str, Any] = {}
    exchange_id: str | None = None


def client_label(info: Any) -> str | None:
    """A client's name and version, as it states them."""
    if type(info) is not dict:
        return None
    return f"{info.get('name', '')} {info.get('version', '')}"[:_LONGEST_LABEL]
