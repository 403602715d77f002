"""The bytes that one message from a client set moving, on both wires, in the order they crossed."""

from collections.abc import Callable, Sequence
from time import perf_counter, time
from typing import Any, Literal

from msgspec import Struct

from mcpyard.core.call import Identity
from mcpyard.core.exchange import Exchange, Verdict

Way = Literal["fromClient", "toServer", "fromServer", "toClient"]
Frame = tuple[float, Way, bytes, int]
"""Seconds since the transcript began, the way, the bytes that are kept, and how many there were."""

MAX_FRAMES = 500
_FRAME_OVERHEAD = 190  # What Python needs to hold one, beyond its bytes.
_OWN_OVERHEAD = 500
_HEAD_BYTES = 2048
_LONGEST_LABEL = 100


class Tap:
    """Where a service's transcripts go. This one keeps none, and only shows them to `echo`."""

    def __init__(self, echo: Callable[[str, bytes], None] | None = None) -> None:
        self.echo = echo
        self.is_resting = False  # No transcript is to be begun just now.
        self.held = 0  # The size of all the transcripts that have not been let go.
        self.room = 0  # The size that one may reach. Beyond it, only the heads of messages count.

    def begin(
        self,
        identity: Identity,
        client: str | None,
        revision: str | None,
        data: bytes,
        way: Way = "fromClient",
    ) -> "Transcript":
        who = identity.principal
        transcript = Transcript(
            self, who, identity.bundle, client, revision, time(), perf_counter(), []
        )
        self.held += _OWN_OVERHEAD
        transcript.add(way, data)
        self.began(transcript)
        return transcript

    def began(self, transcript: "Transcript") -> None:
        pass

    def changed(self, transcript: "Transcript") -> None:
        pass


class Transcript(Struct, gc=False, array_like=True):
    """Once ended it refers to no call or connection, so keeping it keeps nothing else alive."""

    tap: Tap | None  # None once it has been let go.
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
    # The rest is for the tap to fill in.
    number: int = 0
    rebuilt: bool = False  # Its client's messages crossed no wire, or were not taken down.
    exchange: Exchange | None = None  # While a round is running.
    method: str | None = None
    exchange_id: str | None = None
    verdict: Verdict | None = None
    server: str | None = None
    target: str | None = None
    server_seconds: float = 0.0
    notes: Sequence[str] = ()

    @property
    def is_running(self) -> bool:
        return self.seconds is None or self.exchange is not None

    def add(self, way: Way, data: bytes) -> None:
        tap = self.tap
        if tap is None:
            return
        if tap.echo and way in ("fromClient", "toClient"):
            tap.echo("client ->" if way == "fromClient" else "client <-", data)
        frames, length = self.frames, len(data)
        if len(frames) >= MAX_FRAMES:  # The start and the end tell the most.
            self.dropped += 1
            freed = len(frames.pop(MAX_FRAMES // 2)[2]) + _FRAME_OVERHEAD
            self.size -= freed
            tap.held -= freed
        if self.size + length > tap.room:
            data = data[:_HEAD_BYTES]
        frames.append((perf_counter() - self.tick, way, data, length))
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

    def let_go(self) -> None:
        if self.tap:
            self.tap.held -= self.size
            self.tap = None


def client_label(info: Any) -> str | None:
    """A client's name and version, as it states them."""
    if type(info) is not dict:
        return None
    return f"{info.get('name', '')} {info.get('version', '')}"[:_LONGEST_LABEL]
