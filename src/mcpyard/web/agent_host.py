"""The agents of a running hub. Their code is imported only if there are any."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Self

from msgspec import Struct

from mcpyard.config.home import Home
from mcpyard.core.call import Identity
from mcpyard.hub.hub import Hub
from mcpyard.hub.joining import usable_agent
from mcpyard.store.runs import Job, Runs, queue_of
from mcpyard.store.transcripts import Run
from mcpyard.transport.http.asgi import Refused, Request

if TYPE_CHECKING:
    from mcpyard.agent.hosting.crew import Crew


class AgentInfo(Struct, rename="camel"):
    """A configured agent."""

    name: str
    description: str | None
    model: str | None
    bundle: str | None
    is_outside: bool  # It is reached over A2A.
    error: str | None  # A mistake in its entry, a missing key, or a failed health check.


class AgentHost:
    def __init__(self, hub: Hub, home: Home, *, takes_queue: bool = True) -> None:
        self.takes_queue = takes_queue  # Not if it lives only as long as an editor or command.
        self._hub = hub
        self._home = home
        self._crew: Crew | None = None
        hub.pool.builtins["agents"] = lambda scope: self.crew.offering.serving
        hub.on_reconfigure.append(self._reconfigured)

    async def __aenter__(self) -> Self:
        await self._reconfigured()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._crew:
            await self._crew.close()

    @property
    def crew(self) -> "Crew":
        if self._crew is None:
            from mcpyard.agent.hosting.crew import Crew

            self._crew = Crew(self._hub, self._home)
            self._hub.sampler = self._crew.dispatcher.sample
            self._crew.reconfigured()
            if self.takes_queue:
                self._crew.take_queue()
        return self._crew

    async def _reconfigured(self) -> None:
        config = self._hub.config
        samples = any(entry.sampling_model for entry in config.servers.values())
        if self._crew or config.settings.agents or samples:
            self.crew.reconfigured()

    async def described(self) -> list[AgentInfo]:
        if self._crew is None:
            return []
        crew = self._crew
        await crew.checked()
        config = self._hub.config
        return [
            AgentInfo(
                name,
                crew.description(name),
                entry.model,
                entry.bundle,
                bool(entry.url),
                crew.fault(name),
            )
            for name, entry in config.settings.agents.items()
        ]

    async def submit(self, name: str, prompt: str, identity: Identity) -> Run:
        hub = self._hub
        usable_agent(hub.config, name)
        from mcpyard.agent.extra import require

        require("dbos")
        job = Job(prompt, identity, is_typed=True)
        run = await Runs(hub.database).submit(name, job, queue_of(hub.config.path))
        await hub.changes.catch_up()
        return run

    async def a2a(self, request: Request, identity: Identity) -> None:
        if not self._hub.config.settings.agents:
            raise Refused(404, "This hub has no agents.")
        await self.crew.a2a(request, identity)


@asynccontextmanager
async def with_its_agents(hub: Hub, home: Home) -> AsyncIterator[AgentHost]:
    """Open a hub for a command that only looks at what it offers."""
    async with hub, AgentHost(hub, home, takes_queue=False) as agents:
        yield agents
