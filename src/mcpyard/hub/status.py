"""A hub's state, for people."""

import os

from msgspec import Struct

from mcpyard.config.model import Config, ServerEntry
from mcpyard.hub.upstream.health import Check
from mcpyard.hub.upstream.launch import InstanceKey
from mcpyard.hub.upstream.pool import Pool
from mcpyard.hub.upstream.supervisor import Upstream
from mcpyard.wire.methods import PROMPTS, RESOURCES, TEMPLATES, TOOLS

_NOUNS = {"tool": TOOLS, "prompt": PROMPTS, "resource": RESOURCES, "template": TEMPLATES}


class ServerStatus(Struct, rename="camel", omit_defaults=True):
    server: str
    state: str
    project: str | None = None
    revision: str | None = None
    offers: dict[str, int] | None = None
    calls: int = 0
    error: str | None = None  # Why it is failed or unhealthy now.
    latency_ms: float | None = None
    last_error: Check | None = None
    history: list[Check] = []  # Oldest first.
    transport: str | None = None  # None for a URL that has yet to be reached.

    def __str__(self) -> str:
        line = f"{self.server}: {self.state}"
        if self.error:
            return f"{line}. {self.error}"
        if self.offers is None or self.state == "starting":
            return line
        counts = [
            f"{n} {noun}{'s' * (n != 1)}" for noun, n in self.offers.items() if n or noun == "tool"
        ]
        when = f"MCP {self.revision}" if self.state == "ready" else "starts on first use"
        return f"{line} ({', '.join(counts)}; {when})"


def status_of(upstream: Upstream, key: InstanceKey | None = None) -> ServerStatus:
    listing, health, latest = upstream.listing, upstream.health, upstream.latest
    failing = upstream.state == "failed" or (upstream.state == "ready" and health.failures_in_a_row)
    error = (
        health.last_error.error
        if health.last_error and failing
        else upstream.list_errors.get(TOOLS)
    )
    detected = None
    if latest and upstream.entry.url:
        detected = "sse" if latest.link.channel.predates_stateless else "http"
    return ServerStatus(
        upstream.key,
        "unhealthy" if error and upstream.state == "ready" else upstream.state,
        None
        if key is None or upstream.entry.shared
        else os.fsencode(key.project).decode(errors="replace"),
        latest.revision.name if latest else None,
        {noun: listing.items(kind).count for noun, kind in _NOUNS.items()} if listing else None,
        upstream.calls,
        error,
        health.history[-1].latency_ms if health.history else None,
        health.last_error,
        list(health.history),
        _transport(upstream.entry, detected),
    )


def _transport(entry: ServerEntry, detected: str | None = None) -> str | None:
    return "builtin" if entry.builtin else "stdio" if entry.command else entry.type or detected


def statuses(config: Config, pool: Pool) -> list[ServerStatus]:
    """One for each instance that is not idle, and one for each server that has no such instance."""
    found = []
    for key, entry in config.servers.items():
        instances = [*pool.instances(key).items()]
        active = [status_of(u, place) for place, u in instances if u.state != "idle"]
        dormant = [status_of(u) for _, u in instances[:1]]
        state = "disabled" if entry.disabled else "idle"
        found += active or dormant or [ServerStatus(key, state, transport=_transport(entry))]
    return found
