"""A trace as a server. It is an ordinary handler, so it speaks every revision."""

from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import msgspec

from mcpyard.core.call import Call, InputRequired, Outcome, Question, Result, tool_error
from mcpyard.core.masking import Masker
from mcpyard.core.sealing import Sealer
from mcpyard.core.subscriptions import Broadcast, Interests
from mcpyard.era.inbound.service import Service
from mcpyard.era.transcripts import TracedStep
from mcpyard.monitor.replay.differences import Comparer
from mcpyard.monitor.replay.trace_file import Trace, name_of
from mcpyard.version import VERSION
from mcpyard.wire import errors, methods
from mcpyard.wire.errors import MCPError, ResourceNotFound
from mcpyard.wire.fields import Fields, encode, field, plain, present
from mcpyard.wire.ranges import RANGE_KEY

_STATE_SECONDS = 24 * 3600
_EXAMPLES = 3
_LONGEST_EXAMPLE = 300


class ReplayServer:
    def __init__(self, trace: Trace, comparer: Comparer) -> None:
        self._trace = trace
        self._comparers = {
            flag: msgspec.structs.replace(comparer, masked=flag) for flag in (False, True)
        }
        self._by_name: dict[tuple[str, str], list[int]] = defaultdict(list)
        for number, call in enumerate(trace.calls):
            self._by_name[call.method, call.name].append(number)
        self._played: set[int] = set()
        self._broadcast = Broadcast()
        self._sealer = Sealer()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[Service]:
        yield Service(self, {"name": self._trace.server.server or "mcpyard", "version": VERSION})

    async def __call__(self, call: Call) -> Outcome:
        server = self._trace.server
        if call.method == methods.DISCOVER:
            capabilities: Fields = {"tools": {}} | server.capabilities
            capabilities.pop("extensions", None)  # A task in a trace is played as a plain call.
            return present(capabilities=capabilities, instructions=server.instructions)
        if kind := methods.LISTS.get(call.method):
            return {kind.key: server.lists.get(kind.key, [])}
        if call.method == methods.LISTEN:
            return await self._broadcast.serve(call, Interests.of(call.params))
        if call.state is not None:
            return self._resume(call)
        params = plain(call.params)
        if call.meta and RANGE_KEY in call.meta:
            params["_meta"] = {RANGE_KEY: call.meta[RANGE_KEY]}
        if fitting := [
            number for number in self._named(call, params) if self._fits(number, params)
        ]:
            return self._play(call, fitting, 0)
        return self._unrecorded(call, params)

    def _named(self, call: Call, params: Fields) -> list[int]:
        if call.method == methods.READ_RESOURCE:  # A URI may hold a masked secret.
            return [n for (m, _), found in self._by_name.items() if m == call.method for n in found]
        return self._by_name.get((call.method, name_of(call.method, params)), [])

    def _fits(self, number: int, params: Fields) -> bool:
        recorded = self._trace.calls[number]
        empty: Fields = {"arguments": {}}
        return self._comparers[recorded.masked].same(empty | recorded.params, empty | params)

    def _play(self, call: Call, fitting: list[int], answered: int) -> Outcome:
        """Calls that are alike are played in their order, and the last of them from then on."""
        number = next((n for n in fitting if n not in self._played), fitting[-1])
        recorded, position = self._trace.calls[number], 0
        for step in recorded.steps:
            if step.is_question:
                if position == answered:
                    state = self._sealer.seal(encode([fitting, answered]), call, _STATE_SECONDS)
                    return InputRequired(
                        {_key(answered): Question(step.method, step.params)}, state
                    )
                position += 1
            elif position == answered and _is_wanted(call, step):
                call.emit(step.method, step.params)
        self._played.add(number)
        if error := recorded.error:
            if call.method == methods.READ_RESOURCE and error.code == errors.INVALID_PARAMS:
                raise ResourceNotFound(recorded.name, error.message, error.data)
            raise MCPError(error.message, error.code, error.data)
        return recorded.result or {}

    def _resume(self, call: Call) -> Outcome:
        fitting, answered = msgspec.json.decode(self._sealer.open(call))
        answer = (call.answers or {}).get(_key(answered))
        if answer is None:
            return self._play(call, fitting, answered)
        given = None if isinstance(answer, MCPError) else plain(answer)
        asking = {
            number: questions[answered]
            for number in fitting
            if len(questions := self._trace.calls[number].questions) > answered
        }
        alike = [
            number
            for number, step in asking.items()
            if self._comparers[self._trace.calls[number].masked].same(step.answer, given)
        ]
        # A model never says the same twice, so whatever it says will do.
        alike = alike or [
            number
            for number, step in asking.items()
            if step.method == methods.SAMPLE and (step.answer is None) == (given is None)
        ]
        if alike:
            return self._play(call, alike, answered + 1)
        known = [step.answer for step in asking.values()]
        return _refuse(call, f"The trace has no such answer to that question. {_examples(known)}")

    def _unrecorded(self, call: Call, params: Fields) -> Result:
        if call.method == methods.COMPLETE:
            return {"completion": {"values": []}}
        name = name_of(call.method, params)
        if call.method == methods.READ_RESOURCE:
            raise ResourceNotFound(name, f"The trace has no such read of {name}.")
        if call.method not in methods.MAY_ASK and (call.method, name) not in self._by_name:
            raise errors.unknown_method(call.method)
        known = [self._trace.calls[number].params for number in self._named(call, params)]
        if not known:
            return _refuse(call, f"The trace has no call of {name[:_LONGEST_EXAMPLE]}.")
        examples = _examples([params.get("arguments", params) for params in known])
        return _refuse(call, f"The trace has no call of {name} with these arguments. {examples}")


def _key(answered: int) -> str:
    return f"question-{answered + 1}"


def _is_wanted(call: Call, step: TracedStep) -> bool:
    return step.method != methods.LOG or call.wants_log(field(step.params, "level", str, "info"))


def _examples(values: list[Any]) -> str:
    texts = dict.fromkeys(Masker().json(value, _LONGEST_EXAMPLE) for value in values)
    return f"It has: {', '.join(list(texts)[:_EXAMPLES])}"


def _refuse(call: Call, reason: str) -> Result:
    if call.method != methods.CALL_TOOL:
        raise MCPError(reason, errors.INVALID_PARAMS)
    return tool_error(reason)
