"""The one record of a request's way through a hub, for audit, inspector, metrics and replay."""

import asyncio
from typing import Any, Literal

from msgspec import Struct

from mcpyard.core.call import Call, Outcome
from mcpyard.wire.errors import MCPError

Verdict = Literal["running", "ok", "error", "failed", "refused", "asked", "cancelled"]
"""`error` is a tool's own, `failed` a protocol error, and `refused` what was not forwarded."""


class Exchange(Struct):
    """One round of one request. It holds references only, so keeping it costs next to nothing."""

    call: Call  # As the client sent it.
    id: str  # The rounds of one request share it.
    began: float  # Seconds since the epoch.
    tick: float  # The same moment on the clock that the durations below are measured by.
    round: int = 1
    verdict: Verdict = "running"
    seconds: float = 0.0
    outcome: Outcome | MCPError | None = None
    server: str | None = None  # The key of the server that it was resolved to.
    target: str | None = None  # That server's own name for the tool, prompt or resource.
    stands_for: str | None = None  # The method that it came to, if it calls one of the hub's tools.
    forwarded: Call | None = None  # As the server was sent it.
    forwarded_after: float = 0.0
    answered_after: float = 0.0
    notes: tuple[str, ...] = ()  # What the hub changed or decided, in words.
    # The client was answered with a handle, and the record ends when this does.
    continues: "asyncio.Task[Outcome | MCPError] | None" = None


class Event(Struct):
    """Something for the audit log that is no request: an approval, or a changed definition."""

    kind: Literal["approval", "definition", "admin"]
    principal: str
    subject: str  # SERVER__NAME
    outcome: str
    details: dict[str, Any] = {}
    exchange_id: str | None = None
