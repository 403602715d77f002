"""The captured traffic as readers get it: masked, and ready to be sent as JSON."""

from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from mcpyard.core.exchange import FAULTS, Direction, Verdict

MAX_KEPT = 10_000
NOT_CAPTURING = 'The hub keeps no traffic, since "capture" is false under "monitor".'


class TrafficSummary(Struct, rename="camel", omit_defaults=True, kw_only=True):
    """One message that a client sent or was sent, with all that came of it."""

    id: int  # Rises with each one.
    began: float  # Seconds since the epoch.
    kind: Literal["request", "notification", "response", "unreadable"]
    verdict: Verdict
    principal: str
    method: str | None = None
    name: str | None = None  # The tool, prompt or resource, as the client named it.
    server: str | None = None
    client: str | None = None  # The name and version that it states.
    revision: str | None = None
    bundle: str | None = None
    ms: float | None = None  # Absent while the client waits.
    error: str | None = None
    size: int = 0  # The bytes of all its messages.
    exchange_id: str | None = None  # As in the audit log.


class TrafficMessage(Struct, rename="camel", omit_defaults=True):
    """One JSON-RPC message. `text` is as it crossed the wire, unless it had a secret to mask."""

    ms: float  # Since the exchange began.
    way: Direction
    label: str  # Its method, or "result", "error", "unreadable" or "large".
    text: str
    size: int
    masked: bool = False
    cut: bool = False  # It was too large to keep, so `text` is only its start.


class TrafficDetail(Struct, rename="camel", kw_only=True):
    """An exchange in full."""

    summary: TrafficSummary
    messages: list[TrafficMessage]  # Of both legs, oldest first.
    changes: list[str]  # What the hub changed or decided, in words.
    params: dict[str, Any] | None  # Of the request, less what the protocol adds: to send it again.
    target: str | None  # The server's own name for what was asked for.
    server_revision: str | None
    server_ms: float | None  # The part of `ms` that was spent waiting for the server.
    dropped: int  # Messages that were left out of the middle of a very long exchange.
    rebuilt: bool  # The client's leg comes from the hub's record of the call, and not from a wire.
    missed: int = 0  # In a stream: how many before this one were let go unread.


class TrafficPage(Struct, rename="camel"):
    """Oldest first. In a stream, a summary replaces an earlier one with the same id."""

    exchanges: list[TrafficSummary]
    capturing: bool
    missed: int = 0  # Not kept in a flood that nobody watched, or let go before they were read.


class TrafficFilter(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """Each text is a pattern, in which * stands for anything."""

    server: str | None = None
    name: str | None = None  # As the client named it, or as its server does.
    method: str | None = None
    client: str | None = None
    principal: str | None = None
    bundle: str | None = None
    verdict: Verdict | None = None
    errors: bool = False  # Only those that went wrong.
    limit: Annotated[int, Meta(ge=0, le=MAX_KEPT)] = MAX_KEPT  # The latest of those that are kept.

    def admits(self, summary: TrafficSummary, target: str | None) -> bool:
        if self.errors and summary.verdict not in FAULTS:
            return False
        return (
            self.verdict in (None, summary.verdict)
            and _matches(summary.server, self.server)
            and (_matches(summary.name, self.name) or _matches(target, self.name))
            and _matches(summary.method, self.method)
            and _matches(summary.bundle, self.bundle)
            and _matches(summary.principal, self.principal)
            and _matches(summary.client, self.client and self.client + "*")
        )


def _matches(text: str | None, pattern: str | None) -> bool:
    return not pattern or (text is not None and (text == pattern or fnmatchcase(text, pattern)))


def milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 3)
