"""Agents that are defined in Python, and run in the program that defines them."""

import os
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cache, partial
from typing import Any, Literal, TypedDict, Unpack

import msgspec

from mcpyard.agent.loop import AgentLoop, ChatSession, capabilities
from mcpyard.agent.models.api import OnText
from mcpyard.agent.toolbox import Toolbox, completions
from mcpyard.agent.tree import SCHEMA, RunNode, RunTree, as_result, ignore, tool_description
from mcpyard.client import connection
from mcpyard.client.callbacks import Callbacks, OnElicit
from mcpyard.client.connection import ClientConnection
from mcpyard.config.home import Home
from mcpyard.config.model import legal
from mcpyard.config.sections import AgentEntry, ModelEntry, SearchSettings
from mcpyard.core.call import OWNER, Caller, Result
from mcpyard.era.outbound.connection import ClientOptions
from mcpyard.hub.compat.arguments import ArgumentCheck
from mcpyard.hub.tool_search import ToolSearch
from mcpyard.store.runs import Job
from mcpyard.store.transcripts import Run, Step
from mcpyard.transport.dial import Destination, is_url
from mcpyard.version import VERSION
from mcpyard.wire.fields import Fields, plain
from mcpyard.wire.text import well_formed
from mcpyard.wire.types import Tool

INFO = {"name": "mcpyard-agent", "version": VERSION}

OnStep = Callable[[Run, Step], object]


class Model(ModelEntry):
    """A language model, with the keys of an entry of `models`, spelt as Python spells them."""

    def __repr__(self) -> str:
        return f"Model({self.model!r}, api={self.api!r})"  # Without the key.


class _Limits(TypedDict, total=False):
    max_steps: int
    max_tokens: int
    max_seconds: float
    max_depth: int
    preview_bytes: int
    search_above: int
    sampling: Literal["ask", "allow", "deny"]


class Agent:
    """A model with instructions, tools and limits.

    Args:
        tools: Whatever a `Client` takes, or an mcpServers file, for which a private hub starts.
        bundle: The part of that hub, or of the hub at that URL, that the agent may use.
        headers: Sent with every request to a URL.
        resources: URIs to attach to every job.
        agents: Others that it may delegate to. Each is a tool with that agent's name.
        on_elicit: Asks the person, as a `Client`'s does. That includes the hub's approvals.
    """

    def __init__(
        self,
        model: Model,
        *,
        name: str = "agent",
        description: str | None = None,
        instructions: str = "",
        tools: connection.AnyTarget | None = None,
        bundle: str | None = None,
        headers: Mapping[str, str] | None = None,
        resources: Sequence[str] = (),
        agents: Sequence["Agent"] = (),
        on_elicit: OnElicit | None = None,
        **limits: Unpack[_Limits],
    ) -> None:
        if not isinstance(model, Model) or not model.model:
            raise TypeError('The first argument is a model, such as Model("qwen3", base_url=URL).')
        if unknown := limits.keys() - _Limits.__annotations__.keys():
            raise TypeError(f"Agent has no option {min(unknown)!r}.")
        names = [name, *(agent.name for agent in agents)]
        if len(set(names)) < len(names) or legal(name)[:64] != name or not name:
            raise ValueError("Give each agent a name of its own, of letters, digits, _ and -.")
        self.name: str = name
        self._models = {model.model: _checked(model, ModelEntry)}
        entry = AgentEntry(description, model.model, instructions, None, [*resources], **limits)
        self._entry = _checked(entry, AgentEntry)
        self._target = None if tools is None else _target(tools, bundle, headers or {})
        self._agents = [*agents]
        self._ask = Callbacks(on_elicit, None, ()) if on_elicit else None

    async def run(
        self, prompt: str, *, on_text: OnText | None = None, on_step: OnStep | None = None
    ) -> Run:
        """Do one job. A run that fails or meets a budget is returned too, with its steps."""
        async with self.chat() as chat:
            return await chat.send(prompt, on_text=on_text, on_step=on_step)

    @asynccontextmanager
    async def chat(self) -> AsyncIterator["Chat"]:
        """A conversation, for which the tools stay connected."""
        async with self._connected(RunTree(self._ask)) as session:
            yield Chat(self, session)

    @asynccontextmanager
    async def _connected(self, tree: RunTree) -> AsyncIterator[ChatSession]:
        declared = capabilities(self._entry, tree)
        async with AsyncExitStack() as stack:

            @cache
            def search() -> ToolSearch:
                from mcpyard.search.engine import SearchEngine

                engine = SearchEngine(SearchSettings(keywords_only=True), Home.find())
                stack.push_async_callback(engine.close)
                return engine

            server = None
            if self._target:
                server = ClientConnection(self._target, ClientOptions(INFO, declared), None, None)
                await server.open()
                stack.push_async_callback(server.close)
            delegates = [(agent._as_tool(), agent._delegated) for agent in self._agents]
            caller = Caller(OWNER, declared, INFO)
            yield ChatSession(Toolbox(server, caller, self._entry, search, delegates))

    def _as_tool(self) -> Tool:
        description = tool_description(self.name, self._entry.description)
        return Tool(name=self.name, description=description, input_schema=SCHEMA)

    async def _delegated(self, parent: RunNode, step: Step, arguments: Fields) -> Result:
        prompt = plain(ArgumentCheck(SCHEMA).apply(arguments))["prompt"]
        node = parent.below(step, self.name, prompt, self._entry)

        async def work() -> str:
            async with self._connected(node.tree) as session:
                return await AgentLoop(node, session, self._models).run()

        return as_result(await node.execute(work))


class Chat:
    """A conversation with an agent. Each message is a run, with budgets of its own."""

    def __init__(self, agent: Agent, session: ChatSession) -> None:
        self._agent = agent
        self._session = session

    async def send(
        self, prompt: str, *, on_text: OnText | None = None, on_step: OnStep | None = None
    ) -> Run:
        """`on_text` gets the words as they come, and `on_step` each step as it begins and ends."""
        agent, prompt = self._agent, well_formed(prompt)
        tree = RunTree(agent._ask, on_text=on_text or ignore)
        if on_step:
            tree.on_step = lambda run, step, depth: on_step(run, step)
        job = Job(prompt, OWNER, is_typed=True)
        node = RunNode(Run(agent.name, prompt), job, agent._entry, tree)
        return await node.execute(AgentLoop(node, self._session, agent._models).run)

    async def complete(self, line: str) -> list[str]:
        """What the last word of a line with `@uri` or `/name` could become."""
        return await completions(self._session.toolbox, line)


def _checked(value: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(msgspec.to_builtins(value), kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"{error}.") from None


def _target(
    tools: connection.AnyTarget, bundle: str | None, headers: Mapping[str, str]
) -> Destination:
    resolve = partial(connection.resolve, headers=headers, cwd=None, transport=None, protocol=None)
    if isinstance(tools, str | os.PathLike) and connection.is_config(tools):
        hub = [sys.executable, "-P", "-m", "mcpyard", "serve", "--stdio", str(tools)]
        return resolve([*hub, "--bundle", bundle] if bundle else hub, env=os.environ)
    if bundle and not (isinstance(tools, str) and is_url(tools)):
        raise ValueError(
            "A bundle is part of a hub. Give its URL, or an mcpServers file, as tools."
        )
    return resolve(f"{str(tools).rstrip('/')}/{bundle}" if bundle else tools, env={})
