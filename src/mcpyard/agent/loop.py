"""The loop: ask the model, run the calls that it asks for, and give it their results.

Each step is recorded before and after. A run that is resumed goes through the same loop, which
takes what is on record in index of doing it again.
"""

import asyncio
import itertools
from collections.abc import Mapping
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from mcpyard.agent.models.api import MALFORMED, ModelReply, arguments_of
from mcpyard.agent.models.client import (
    Expand,
    ModelClient,
    as_answer,
    preferred_model,
    reviewed,
    sampling_request,
)
from mcpyard.agent.toolbox import Toolbox, opening_messages
from mcpyard.agent.tree import BudgetExceeded, RunNode, RunTree
from mcpyard.config.sections import AgentEntry, ModelEntry
from mcpyard.core.call import Question
from mcpyard.store.transcripts import Step, StepStatus
from mcpyard.wire.errors import CallTimeout, ConnectionFailed, MCPError, unknown_method
from mcpyard.wire.fields import Fields, encode
from mcpyard.wire.methods import ELICIT, SAMPLE
from mcpyard.wire.types import (
    SamplingMessage,
    SamplingRequest,
    Text,
    ToolResult,
    ToolUse,
    ToolUseResult,
)

MAX_CALLS_PER_TURN = 64
_LONGEST_REPLY = 8192  # Below this, what is left of a budget also limits the reply.
_UNKNOWN = (
    "The outcome of this call is unknown: it may or may not have had its effect. It was not "
    "repeated. Find out whether it took effect before you call it again."
)


class _Turn(Struct):
    opening: list[SamplingMessage] | None = None  # Kept with the first, as a resource may change.
    reply: ModelReply | None = None


class _Call(Struct):
    is_repeatable: bool = False
    result: ToolResult | None = None


def capabilities(entry: AgentEntry, tree: RunTree) -> dict[str, Any]:
    """What the servers may ask of this agent."""
    modes = {"form": {}, "url": {}} if tree.modes is None else tree.modes
    declared: dict[str, Any] = {"elicitation": modes} if tree.ask else {}
    if entry.sampling == "allow" or (entry.sampling == "ask" and tree.ask):
        declared["sampling"] = {"tools": {}}
    return declared


class ChatSession(Struct):
    """What the runs of a chat share. Each adds its messages to the history."""

    toolbox: Toolbox
    history: list[SamplingMessage] = []


class AgentLoop:
    def __init__(
        self,
        node: RunNode,
        session: ChatSession,
        models: Mapping[str, ModelEntry],
        expand: Expand | None = None,
    ) -> None:
        self._node = node
        self._toolbox = session.toolbox
        self._history = session.history
        self._models = models
        self._expand = expand
        self._model = node.entry.model or ""
        self._samples = itertools.count(len(node.run.steps) + 1)

    async def run(self) -> str:
        node, entry = self._node, self._node.entry
        async with ModelClient(self._model, self._models[self._model], self._expand) as client:
            opening = await self._opening()
            parts = [entry.instructions, await self._toolbox.instructions()]
            request = SamplingRequest([], 0, "\n\n".join(filter(None, parts)))
            for turn in map(str, itertools.count(1)):
                request.tools = await self._toolbox.shown()
                request.messages = [*self._history, *opening]
                if (done := node.recall(turn, _Turn)) and done.reply:
                    reply = done.reply
                else:
                    step = Step(turn, "model", self._model)
                    reply = await self._ask_model(step, client, request, opening or None)
                self._history += [*opening, reply.message]
                opening = []
                if not reply.calls:
                    break
                await self._calls(turn, reply)
        if reply.stop == "refusal":
            raise MCPError(f'The model "{self._model}" refused. {reply.message.text}'.rstrip())
        node.run.answer = reply.message.text  # Kept even if it was cut off.
        if reply.stop == "contextFull":
            raise MCPError(f'The model "{self._model}" has an overfull context, and was cut off.')
        if reply.stop == "maxTokens":
            if node.tokens_left <= 0:
                node.check_budgets()
            raise BudgetExceeded(
                "tokens", 'The reply was cut off at the model\'s "maxOutputTokens".'
            )
        return reply.message.text

    async def _opening(self) -> list[SamplingMessage]:
        node = self._node
        if (first := node.recall("1", _Turn)) and first.opening:
            return first.opening
        # A chat's history holds the resources already. An A2A context's has only jobs and answers.
        is_attached = self._history and not node.job.context
        return await opening_messages(
            self._toolbox,
            node.run.prompt,
            () if is_attached else node.entry.resources,
            partial(self._answer, "A server"),
            is_typed=node.job.is_typed,
        )

    async def _ask_model(
        self,
        step: Step,
        client: ModelClient,
        request: SamplingRequest,
        opening: list[SamplingMessage] | None = None,
    ) -> ModelReply:
        node = self._node
        if not node.earlier(step.id):
            node.check_budgets()
        left = max(node.tokens_left, 1)
        if left < (request.max_tokens or client.entry.max_output_tokens or _LONGEST_REPLY):
            request = replace(request, max_tokens=left)
        step = await node.begin(step, _Turn(opening))

        def keep(text: str) -> None:
            step.text += text
            if step.kind == "model" and not node.parent:
                node.tree.on_text(text)

        try:
            reply = await client.reply(request, keep)
        except MCPError as error:
            await node.end(step, "error", f"{step.text}\n{error.message}".lstrip())
            raise
        step.input_tokens, step.output_tokens = reply.input_tokens, reply.output_tokens
        memo = _Turn(opening, reply) if step.kind == "model" else None
        await node.end(step, "ok", reply.message.text, memo)
        return reply

    async def _calls(self, turn: str, reply: ModelReply) -> None:
        """Every call gets a result, even if cancelled, or no API would take the conversation."""
        calls = reply.calls
        results = [ToolUseResult(call.id, [Text(_UNKNOWN)], is_error=True) for call in calls]
        self._history.append(SamplingMessage("user", list(results)))

        async def make(index: int, call: ToolUse) -> None:
            if fault := _fault_in(reply, index):
                result = await self._refuse(f"{turn}.{index + 1}", call, fault)
            else:
                result = await self._call(f"{turn}.{index + 1}", call)
            results[index].content, results[index].is_error = result.content, result.is_error

        try:
            async with asyncio.TaskGroup() as group:
                for index, call in enumerate(calls):
                    group.create_task(make(index, call))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _refuse(self, step_id: str, call: ToolUse, fault: str) -> ToolResult:
        step = await self._node.begin(Step(step_id, "tool", call.name, arguments_of(call)))
        await self._node.end(step, "error", fault)
        return _failure(fault)

    async def _call(self, step_id: str, call: ToolUse) -> ToolResult:
        node, toolbox = self._node, self._toolbox
        begun = node.recall(step_id, _Call)
        if begun and begun.result:
            return begun.result
        name, arguments = toolbox.target(call.name, call.input)
        is_repeatable = begun.is_repeatable if begun else toolbox.is_repeatable(name)
        step = Step(step_id, "tool", name, encode(arguments).decode())
        step = await node.begin(step, _Call(is_repeatable))
        status: StepStatus
        if begun and not (is_repeatable or step.run):  # A delegate's own run is resumed.
            status, result = "unknown", _failure(f"The hub stopped during the call. {_UNKNOWN}")
        else:
            status, result = await self._attempt(step, arguments)
        text = "\n".join(
            block.text if isinstance(block, Text) else f"[{type(block).__name__}]"
            for block in result.content
        )
        await node.end(step, status, text, _Call(result=result))
        return result

    async def _attempt(self, step: Step, arguments: Any) -> tuple[StepStatus, ToolResult]:
        try:
            answer = partial(self._answer, step.name)
            result = await self._toolbox.call(self._node, step, arguments, answer)
        except MCPError as error:
            was_sent = isinstance(error, ConnectionFailed) and error.sent
            if not (was_sent or isinstance(error, CallTimeout)):
                return "error", _failure(error.message)
            warning = "" if self._toolbox.is_repeatable(step.name) else f" {_UNKNOWN}"
            return "unknown", _failure(error.message + warning)
        return "error" if result.is_error else "ok", result

    async def _answer(self, asker: str, question: Question) -> Fields:
        """An elicitation may be the hub asking for approval, so only a person ever answers one."""
        tree, entry = self._node.tree, self._node.entry
        if question.method == ELICIT and tree.ask:
            return await tree.ask(question)
        if question.method != SAMPLE or "sampling" not in capabilities(entry, tree):
            raise unknown_method(question.method)
        request = sampling_request(question)
        name = preferred_model(request.model_preferences, self._models, self._model)
        if entry.sampling == "ask" and tree.ask:
            request = await reviewed(request, asker, name, tree.ask)
        step = Step(f"s{next(self._samples)}", "sampling", name, request.messages[-1].text)
        async with ModelClient(name, self._models[name], self._expand) as client:
            reply = await self._ask_model(step, client, request)
            return as_answer(reply, client.entry.model)


def _failure(text: str) -> ToolResult:
    return ToolResult([Text(text)], is_error=True)


def _fault_in(reply: ModelReply, index: int) -> str | None:
    """Why a call is not even tried."""
    call, is_last = reply.calls[index], index == len(reply.calls) - 1
    if reply.stop == "refusal" or (is_last and reply.stop in ("maxTokens", "contextFull")):
        return "Your reply was cut off, so this call was not made. Make it again, but shorter."
    if index >= MAX_CALLS_PER_TURN:
        return f"Only {MAX_CALLS_PER_TURN} calls are made at a time. Make this one again."
    if MALFORMED in (call.meta or {}):
        return f"The arguments must be one JSON object, and were: {arguments_of(call)[:500]}"
    return None
