"""The built-in server whose tools are the agents.

A call reaches it as any call reaches a server: through the hub's bundles, policy, approval and
audit, and then as bytes that say nothing of the caller. So the hub adds a ticket, in place of any
that a client sent, by which this server finds the call as the hub saw it.
"""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from mcpyard.agent import delegation
from mcpyard.agent.hosting.dispatcher import Dispatcher
from mcpyard.agent.toolbox import StepCall
from mcpyard.agent.tree import Tree
from mcpyard.client.results import tool_result
from mcpyard.core.call import Call
from mcpyard.core.exchange import Exchange
from mcpyard.era.inbound.service import Service
from mcpyard.hub.joining import usable_agent
from mcpyard.server.context import Context
from mcpyard.server.server import Server
from mcpyard.store.runs import Job
from mcpyard.store.transcripts import Run, Step
from mcpyard.version import VERSION
from mcpyard.wire.errors import MCPError, ToolError
from mcpyard.wire.types import ToolResult

_TICKET = "mcpyard/ticket"
_PROGRESS_SECONDS = 10  # A call that shows no progress is given up.


class Submission(Call):
    """A call that queues its job, and does not wait for it."""

    context: str | None = None
    depth: int = 0
    run: Run | None = None


class Offering:
    def __init__(
        self, dispatcher: Dispatcher, descriptions: Callable[[], Awaitable[dict[str, str | None]]]
    ) -> None:
        self._dispatcher = dispatcher
        self._hub = hub = dispatcher.hub
        self._descriptions = descriptions
        self._calls: dict[str, Call] = {}
        hub.recorder.before_forwarding.append(self._issue_ticket)
        hub.recorder.on_end.append(self._drop_ticket)

    async def _issue_ticket(self, exchange: Exchange) -> None:
        entry = self._hub.config.servers.get(exchange.server or "")
        if entry and entry.builtin == "agents" and exchange.forwarded:
            self._calls[exchange.id] = exchange.call
            exchange.forwarded.meta = (exchange.forwarded.meta or {}) | {_TICKET: exchange.id}

    def _drop_ticket(self, exchange: Exchange) -> None:
        self._calls.pop(exchange.id, None)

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
            call = self._calls.pop(str(context.meta.get(_TICKET)), None)
            if call is None:
                raise ToolError("The agents are being set up. Try again.")
            try:
                if isinstance(call, Submission):
                    return await self._submit(name, prompt, call)
                return tool_result(
                    delegation.as_result(await self._run(name, prompt, call, context))
                )
            except MCPError as error:
                raise ToolError(error.message) from None

        return tool

    async def _submit(self, name: str, prompt: str, call: Submission) -> ToolResult:
        dispatcher, identity = self._dispatcher, call.caller.identity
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
            if isinstance(call, StepCall) and call.node and call.step:
                return await self._dispatcher.delegate(call.node, call.step, name, prompt)
            tree = Tree()
            tree.on_step = report
            if isinstance(modes := context.caller.capabilities.get("elicitation"), dict):
                tree.modes = modes
                tree.ask = lambda question: context._conversation.ask(question, None)
            return await self._dispatcher.run(name, Job(prompt, call.caller.identity), tree)
        finally:
            living.cancel()
