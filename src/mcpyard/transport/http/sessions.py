"""The sessions of Streamable HTTP, with the streams that a client may come back for."""

import asyncio
import os
import time
from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from mcpyard.core.call import Identity
from mcpyard.era.inbound.service import Service
from mcpyard.era.inbound.session import Session
from mcpyard.transport.http.asgi import Refused
from mcpyard.transport.http.leases import Lease
from mcpyard.transport.http.streams import EventStream

MAX_SESSIONS = 10_000
SESSION_TIMEOUT = 3600.0
_KEPT_STREAMS = 64
_KEPT_BYTES = 16 * 1024 * 1024
_KEPT_SECONDS = 120.0
_STANDING = b"0"
_STANDING_BYTES = 256 * 1024  # Many clients never open that stream.


def continues(session: Session, identity: Identity) -> bool:
    """Whether the caller may use the session, which then has any rights that they have gained.

    One who has lost any must start afresh, since the session may hold what they can no longer see.
    """
    before = session.caller.identity
    if identity == before:
        return True
    rights = {"granted": before.granted, "scopes": before.scopes, "admin": before.admin}
    has_bundles = identity.granted is None or (
        before.granted is not None and identity.granted >= before.granted
    )
    has_all = has_bundles and identity.scopes >= before.scopes and identity.admin >= before.admin
    if not has_all or replace(identity, **rights) != before:
        return False
    session.widen(identity)
    return True


class HttpSession(Session):
    def __init__(self, service: Service, identity: Identity) -> None:
        self.standing = EventStream(_STANDING, _STANDING_BYTES)
        super().__init__(service, identity, self.standing)
        self.id = service.stamp + os.urandom(16).hex()
        self.last_used = self.last_seen = time.monotonic()
        self._streams = {_STANDING: self.standing}
        self._last_stream = 0
        self.on_close: Callable[[], None] = lambda: None

    @property
    def attached(self) -> bool:
        """Whether a client is reading one of its streams."""
        return any(stream.attached for stream in self._streams.values())

    def open_stream(self) -> EventStream:
        self._forget_streams(_KEPT_STREAMS)
        self._last_stream += 1
        name = b"%d" % self._last_stream
        stream = self._streams[name] = EventStream(name)
        if self.revision and self.revision.primed_streams:
            stream.send(b"")
        return stream

    def resume_stream(self, last_event_id: str) -> EventStream | None:
        name, _, number = last_event_id.encode().partition(b"-")
        stream = self._streams.get(name)
        if stream is None or not number.isdigit() or len(number) > 18:
            return None
        stream.rewind(int(number))
        return stream

    def _forget_streams(self, keep: int) -> None:
        """Finished streams go oldest first, and those that were read before those that were not."""
        finished = [stream for stream in self._streams.values() if stream.ended]
        finished.sort(key=lambda stream: not stream.exhausted)
        size = sum(stream.size for stream in finished)
        for count, stream in zip(range(len(finished), 0, -1), finished, strict=True):
            if count <= keep and (size <= _KEPT_BYTES or count == 1):
                break
            size -= stream.size
            del self._streams[stream.name or b""]

    def tidy(self) -> None:
        if time.monotonic() - self.last_used > _KEPT_SECONDS:
            self._forget_streams(0)

    def close(self) -> None:
        super().close()
        self.standing.end()
        self.on_close()


class Sessions:
    def __init__(self, timeout: Callable[[], float]) -> None:
        self._timeout = timeout
        self._sessions: dict[str, HttpSession] = {}
        self._sweeper: asyncio.TimerHandle | None = None

    def __iter__(self) -> Iterator[HttpSession]:
        return iter(list(self._sessions.values()))

    def add(self, session: HttpSession, lease: Lease | None) -> None:
        """At the limit the longest idle session goes; its client only has to initialize again."""
        if len(self._sessions) >= MAX_SESSIONS:
            idle = [s for s in self if not s.running and not s.attached]
            if not idle:
                session.close()
                raise Refused(503, f"{MAX_SESSIONS} sessions are in use, which is the limit.")
            for oldest in sorted(idle, key=lambda s: s.last_used)[: MAX_SESSIONS // 100]:
                self.end(oldest)
        self._sessions[session.id] = session
        if lease:
            end = partial(self.end, session)
            lease.sessions.add(end)
            session.on_close = partial(lease.sessions.discard, end)
        if self._sweeper is None:
            self._sweep()

    def find(self, session_id: str, identity: Identity) -> HttpSession | None:
        session = self._sessions.get(session_id)
        if session is None or not continues(session, identity):
            return None
        session.last_used = time.monotonic()
        return session

    def end(self, session: HttpSession) -> None:
        self._sessions.pop(session.id, None)
        session.close()

    def _sweep(self) -> None:
        now = time.monotonic()
        for session in self:
            session.tidy()
            if session.attached:
                session.last_seen = now
            elif now - max(session.last_used, session.last_seen) > self._timeout():
                self.end(session)
        self._sweeper = None
        if self._sessions:
            interval = min(self._timeout() / 4, _KEPT_SECONDS / 2)
            self._sweeper = asyncio.get_running_loop().call_later(interval, self._sweep)

    def close(self) -> None:
        for session in self:
            self.end(session)
        if self._sweeper:
            self._sweeper.cancel()
            self._sweeper = None
