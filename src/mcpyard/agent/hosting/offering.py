"""The built-in server whose tools are the agents. A call reaches it through the whole pipeline."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from msgspec import Struct

from mcpyard.agent import delegation
from mcpyard.agent.hosting.dispatcher import AgentRunner
from mcpyard.agent.toolbox import Delegation
from mcpyard.agent.tree import RunTree
from mcpyard.client.results import tool_result
from mcpyard.config.model import usable_agent
from mcpyard.core.call import Call
from mcpyard.core.caller import Identity
from mcpyard.era.inbound.service import Service
from mcpyard.server.context import Context
from mcpyard.server.server import Server
from mcpyard.store.runs import Job
from mcpyard.store.transcripts import Run, Step
from mcpyard.version import VERSION
from mcpyard.wire.errors import MCPError, ToolError
from mcpyard.wire.types import ToolResult

_PROGRESS_SECONDS = 10  # A call that shows no progress is given up.


class RunRequest(Struct):
    """The `origin` of a call that queues its job, and does not wait for it."""

    context: str | None = None
    depth: int = 0
    run: Run | None = None


class AgentTools:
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
            about = delegation.described(name, description)
            server.tool(
                self._tool(name), name=name, description=about, input_schema=delegation.SCHEMA
            )
        async with server._serving() as service:
            yield service

    def _tool(self, name: str) -> Callable[[str, Context], Awaitable[ToolResult]]:
        async def tool(prompt: str, context: Context) -> ToolResult:
            call = context._conversation.call
            try:
                if isinstance(call.origin, RunRequest):
                    return await self._submit(name, prompt, call.caller.identity, call.origin)
                return tool_result(
                    delegation.as_result(await self._run(name, prompt, call, context))
                )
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
