"""A hub's state, for people."""

import os

from msgspec import Struct

from mcpyard.config.model import ServerEntry
from mcpyard.hub.health import Check
from mcpyard.hub.hub import Hub
from mcpyard.hub.recipe import Scope
from mcpyard.hub.upstream import Upstream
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


def status_of(upstream: Upstream, scope: Scope | None = None) -> ServerStatus:
    listing, health = upstream.listing, upstream.health
    failing = upstream.state == "failed" or (upstream.state == "ready" and health.failures_in_a_row)
    error = (
        health.last_error.error
        if health.last_error and failing
        else upstream.list_errors.get(TOOLS)
    )
    return ServerStatus(
        upstream.key,
        "unhealthy" if error and upstream.state == "ready" else upstream.state,
        None
        if scope is None or upstream.entry.shared
        else os.fsencode(scope.project).decode(errors="replace"),
        upstream.revision,
        {noun: len(listing.items(kind)) for noun, kind in _NOUNS.items()} if listing else None,
        upstream.calls,
        error,
        health.history[-1].latency_ms if health.history else None,
        health.last_error,
        list(health.history),
        _transport(upstream.entry, upstream.transport),
    )


def _transport(entry: ServerEntry, detected: str | None = None) -> str | None:
    return "builtin" if entry.builtin else "stdio" if entry.command else entry.type or detected


def statuses(hub: Hub) -> list[ServerStatus]:
    """One for each instance that is not idle, and one for each server that has no such instance."""
    found = []
    for key, entry in hub.config.servers.items():
        instances = [(scope, u) for (scope, name), u in hub.pool.upstreams.items() if name == key]
        active = [status_of(u, scope) for scope, u in instances if u.state != "idle"]
        dormant = [status_of(u) for _, u in instances[:1]]
        state = "disabled" if entry.disabled else "idle"
        found += active or dormant or [ServerStatus(key, state, transport=_transport(entry))]
    return found
