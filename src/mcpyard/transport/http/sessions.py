"""The sessions of Streamable HTTP, with the streams that a client may come back for."""

import asyncio
import os
import time
from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from mcpyard.core.caller import Identity
from mcpyard.era.inbound.service import Service
from mcpyard.era.inbound.session import Session
from mcpyard.transport.http.asgi import HttpError
from mcpyard.transport.http.leases import Lease
from mcpyard.transport.http.retention import Retention
from mcpyard.transport.http.streams import MAX_UNREAD_BYTES, EventStream

MAX_SESSIONS = 10_000
SESSION_TIMEOUT = 3600.0
_SWEEP_SECONDS = 60.0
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
    def __init__(self, service: Service, identity: Identity, retention: Retention) -> None:
        self._retention = retention
        self.standing = EventStream(_STANDING, _STANDING_BYTES, retention)
        super().__init__(service, identity, self.standing)
        self.id = service.replica_id + os.urandom(16).hex()
        self.last_used = self.last_seen = time.monotonic()
        self._streams = {_STANDING: self.standing}
        self._last_stream = 0
        self.on_close: Callable[[], None] = lambda: None

    @property
    def attached(self) -> bool:
        """Whether a client is reading one of its streams."""
        return any(stream.attached for stream in self._streams.values())

    def open_stream(self) -> EventStream:
        if self.standing.ended:  # The session has, so this one only carries its last words.
            return EventStream()
        self._last_stream += 1
        name = b"%d" % self._last_stream
        forget = partial(self._streams.pop, name, None)
        stream = self._streams[name] = EventStream(name, MAX_UNREAD_BYTES, self._retention, forget)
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

    def close(self) -> None:
        super().close()
        while self._streams:
            self._streams.popitem()[1].release()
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
                raise HttpError(503, f"{MAX_SESSIONS} sessions are in use, which is the limit.")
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
            if session.attached:
                session.last_seen = now
            elif now - max(session.last_used, session.last_seen) > self._timeout():
                self.end(session)
        self._sweeper = None
        if self._sessions:
            interval = min(self._timeout() / 4, _SWEEP_SECONDS)
            self._sweeper = asyncio.get_running_loop().call_later(interval, self._sweep)

    def close(self) -> None:
        for session in self:
            self.end(session)
        if self._sweeper:
            self._sweeper.cancel()
            self._sweeper = None
