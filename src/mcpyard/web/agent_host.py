"""The agents of a running hub. Their code is imported only if there are any."""

from typing import Self

from msgspec import Struct

from mcpyard.config.home import Home
from mcpyard.core.call import Identity
from mcpyard.core.faults import NotFound
from mcpyard.hub.hub import Hub
from mcpyard.store.runs import Job, Runs, queue_of
from mcpyard.store.transcripts import Run
from mcpyard.transport.http.asgi import Refused, Request


class AgentInfo(Struct, rename="camel"):
    """A configured agent."""

    name: str
    description: str | None
    model: str | None
    bundle: str | None
    is_outside: bool  # It is reached over A2A.
    error: str | None  # A mistake in its entry, or an outside agent's last failed check.


class AgentHost:
    def __init__(self, hub: Hub, home: Home) -> None:
        self._hub = hub

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        pass

    def described(self) -> list[AgentInfo]:
        settings = self._hub.config.settings
        return [
            AgentInfo(
                name,
                e.description,
                e.model,
                e.bundle,
                bool(e.url),
                e.contradiction(settings.models),
            )
            for name, e in settings.agents.items()
        ]

    async def submit(self, name: str, prompt: str, identity: Identity) -> Run:
        if name not in self._hub.config.settings.agents:
            raise NotFound(f"There is no agent {name[:64]!r}.")
        run, queue = Run(name, prompt, identity.principal), queue_of(self._hub.config.path)
        await Runs(self._hub.database).add(run, Job(prompt, identity, is_typed=True), queue=queue)
        return run

    async def a2a(self, request: Request, identity: Identity) -> None:
        raise Refused(404, "This hub has no agents.")
