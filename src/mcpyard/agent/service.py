"""What a hub with agents or models adds to itself, and the built-in server whose tools they are."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

from msgspec import Struct

from mcpyard.agent.models.client import ModelClient
from mcpyard.agent.runner import AgentRunner
from mcpyard.agent.toolbox import Delegation
from mcpyard.agent.tree import SCHEMA, RunTree, as_result, described
from mcpyard.client.results import tool_result
from mcpyard.config.model import usable_agent
from mcpyard.config.sections import AgentEntry
from mcpyard.core.background import Background, backoff, within
from mcpyard.core.call import Call, Identity
from mcpyard.core.extras import load
from mcpyard.era.inbound.service import Service
from mcpyard.hub.dispatcher import Dispatcher
from mcpyard.hub.tool_search import ToolSearch
from mcpyard.server.context import Context
from mcpyard.server.server import Server
from mcpyard.store.runs import RUNS, Job
from mcpyard.store.transcripts import Run, Step
from mcpyard.transport.http.asgi import HttpError, Request
from mcpyard.version import VERSION
from mcpyard.wire.errors import MCPError, ToolError
from mcpyard.wire.types import ToolResult

if TYPE_CHECKING:
    from mcpyard.agent.queue import RunQueue

_PROGRESS_SECONDS = 10  # A call that shows no progress is given up.
log = logging.getLogger("mcpyard")

_TEND_SECONDS = 1.0
_HEALTH_SECONDS = 30.0
_FIRST_CHECK_SECONDS = 3.0  # For which the list of tools waits, to have the cards' descriptions.


class RunRequest(Struct):
    """The `origin` of a call that queues its job, and does not wait for it."""

    context: str | None = None
    depth: int = 0
    run: Run | None = None


class AgentTools:
    """The built-in server. A call reaches it through the whole pipeline."""

    def __init__(
        self, dispatcher: AgentRunner, descriptions: Callable[[], Awaitable[dict[str, str | None]]]
    ) -> None:
        self._dispatcher = dispatcher
        self._hub = dispatcher.hub
        self._descriptions = descriptions

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[Service]:
        server = Server("agents", version=VERSION)
        for name, description in (await self._descriptions()).items():
            about = described(name, description)
            server.tool(self._tool(name), name=name, description=about, input_schema=SCHEMA)
        async with server._serving() as service:
            yield service

    def _tool(self, name: str) -> Callable[[str, Context], Awaitable[ToolResult]]:
        async def tool(prompt: str, context: Context) -> ToolResult:
            call = context._conversation.call
            try:
                if isinstance(call.origin, RunRequest):
                    return await self._submit(name, prompt, call.caller.identity, call.origin)
                return tool_result(as_result(await self._run(name, prompt, call, context)))
            except MCPError as error:
                raise ToolError(error.message) from None

        return tool

    async def _submit(
        self, name: str, prompt: str, identity: Identity, call: RunRequest
    ) -> ToolResult:
        dispatcher = self._dispatcher
        usable_agent(self._hub.config, name)
        job = Job(prompt, identity, context=call.context, depth=call.depth)
        call.run = await dispatcher.runs.submit(name, job, dispatcher.queue)
        return tool_result({"content": [{"type": "text", "text": f"Queued as {call.run.id}."}]})

    async def _run(self, name: str, prompt: str, call: Call, context: Context) -> Run:
        count = itertools.count(1)

        async def show_life() -> None:
            while True:
                await asyncio.sleep(_PROGRESS_SECONDS)
                context.progress(next(count))

        def report(run: Run, step: Step, depth: int) -> None:
            if step.status == "running":  # Not its name: the caller may have no right to the tool.
                doing = "calls a tool" if step.kind == "tool" else "is thinking"
                context.progress(next(count), message=f"{name} {doing}")

        living = asyncio.create_task(show_life())
        try:
            if isinstance(origin := call.origin, Delegation):
                return await self._dispatcher.delegate(origin.node, origin.step, name, prompt)
            tree = RunTree()
            tree.on_step = report
            if isinstance(modes := context.caller.capabilities.get("elicitation"), dict):
                tree.modes = modes
                tree.ask = lambda question: context._conversation.ask(question, None)
            return await self._dispatcher.run(name, Job(prompt, call.caller.identity), tree)
        finally:
            living.cancel()


class AgentService:
    """Each heavy part starts when it is needed."""

    def __init__(
        self, hub: Dispatcher, service: Service, search_engine: Callable[[], ToolSearch]
    ) -> None:
        self.dispatcher = AgentRunner(hub, service, search_engine)
        self.offering = AgentTools(self.dispatcher, self._descriptions)
        self._faults: dict[str, str | None] = {}  # From each outside agent's latest check.
        self._hub = hub
        self._cards: dict[str, str] = {}  # Their own descriptions.
        self._queue: RunQueue | None = None
        self._news = asyncio.Event()
        self._checked = asyncio.Event()
        self._checking = Background()
        self._tending = Background()
        self._turn = asyncio.Lock()

    def reconfigured(self) -> None:
        self._checking.cancel()
        self._checked.clear()
        self._checking.spawn(self._keep_checking())
        self._news.set()

    def take_queue(self) -> None:
        async def wake() -> None:
            self._news.set()

        self._hub.changes.on(RUNS, wake)
        self._tending.spawn(self._keep_tending())

    async def close(self) -> None:
        await self._checking.close()
        async with self._turn:  # A thread that is starting DBOS cannot be cancelled.
            await self._tending.close()
        await self.dispatcher.close()
        if self._queue:
            await self._queue.close()

    async def a2a(self, request: Request, identity: Identity) -> None:
        try:
            serving = await load("mcpyard.agent.a2a.server")
        except MCPError as error:
            raise HttpError(501, error) from None
        await serving.serve(self.dispatcher, request, identity)

    async def _keep_tending(self) -> None:
        failures, last_fault = 0, None
        while True:
            self._news.clear()
            try:
                async with self._turn:
                    pause = _TEND_SECONDS if await self._tend() else None
                failures, last_fault = 0, None
            except Exception as error:
                fault = _described(error)
                if fault != last_fault:
                    log.error("Submitted runs have to wait. %s", fault)
                failures, last_fault = failures + 1, fault
                pause = backoff(failures, _TEND_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._news.wait()

    async def _tend(self) -> bool:
        """Whether any run is waiting. A hub that never gets one never starts DBOS."""
        await self.dispatcher.runs.cancel_expired()
        waiting = await self.dispatcher.runs.waiting(self.dispatcher.queue)
        if waiting and self._queue is None:
            module = await load("mcpyard.agent.queue")
            self._queue = module.RunQueue(
                self.dispatcher, self._hub.home.state / "runners", self._news.set
            )
        if self._queue:
            await self._queue.tend(waiting)
        return bool(waiting)

    def description(self, name: str) -> str | None:
        entry = self._hub.config.settings.agents[name]
        return entry.description or (self._cards.get(name) if entry.url else None)

    def fault(self, name: str) -> str | None:
        """What is known to keep the agent from working. No model is asked."""
        config = self._hub.config
        try:
            if model := usable_agent(config, name).model:
                ModelClient(model, config.settings.models[model], self.dispatcher.expand).check()
        except MCPError as error:
            return error.message
        return self._faults.get(name)

    async def _descriptions(self) -> dict[str, str | None]:
        with suppress(TimeoutError):
            await within(_FIRST_CHECK_SECONDS, self._checked.wait())
        return {name: self.description(name) for name in self._hub.config.settings.agents}

    async def _keep_checking(self) -> None:
        outside = {n: e for n, e in self._hub.config.settings.agents.items() if e.url}
        self._faults = {name: self._faults.get(name) for name in outside}
        while outside:
            await asyncio.gather(*map(self._check, outside, outside.values()))
            self._checked.set()
            await asyncio.sleep(_HEALTH_SECONDS)
        self._checked.set()

    async def _check(self, name: str, entry: AgentEntry) -> None:
        fault = None
        try:
            self._cards[name] = await (await self.dispatcher.outside(name, entry)).check()
        except MCPError as error:
            fault = error.message
        if fault != self._faults.get(name):
            log.warning("%s", fault or f'The outside agent "{name}" is back.')
        self._faults[name] = fault

    async def checked(self) -> None:
        await self._checked.wait()


def _described(error: Exception) -> str:
    """SQLAlchemy's own text would add the statement and its values."""
    if isinstance(error, MCPError):
        return error.message
    cause = str(getattr(error, "orig", None) or error).partition("\n")[0]
    return f"{type(error).__name__}: {cause}"
