"""Stage: keep back the questions that a server may not put, and answer some for its client."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from msgspec.structs import replace

from mcpyard.core.call import Answers, Call, Handler, InputRequired, Outcome, Question
from mcpyard.core.questions import MAX_ROUNDS, answer_all, for_the_wire, supports
from mcpyard.hub.keys import RELAYED
from mcpyard.hub.middleware.record import exchange_of
from mcpyard.hub.router import route_of
from mcpyard.hub.upstream.supervisor import Upstream
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import Fields, field
from mcpyard.wire.methods import ELICIT, SAMPLE

Sampler = Callable[[str, Question], Awaitable[Fields]]
"""Answers a sampling request with the model of that name."""

_SWITCHES = {SAMPLE: "sampling", ELICIT: "elicitation"}


def questions(inner: Handler, sampler: Sampler) -> Handler:
    def handle(call: Call) -> Awaitable[Outcome]:
        route = route_of(call)
        if route.kept and "answers" in route.kept:  # Those that the hub gave in the client's place.
            call = replace(call, answers=(call.answers or {}) | route.kept["answers"])
        entry = route.upstream.entry
        if entry.sampling and entry.elicitation and not entry.sampling_model:
            return inner(call)
        return _mediate(inner, route.upstream, sampler, call)

    return handle


def _check(server: Upstream, asked: Iterable[Question]) -> None:
    for question in asked:
        if (name := _SWITCHES.get(question.method)) and not getattr(server.entry, name):
            raise MCPError(f'{server.key} asked for {name}, but its entry has "{name}": false.')


async def _mediate(inner: Handler, server: Upstream, sampler: Sampler, call: Call) -> Outcome:
    entry = server.entry
    model = entry.sampling and not supports(call.caller, "sampling") and entry.sampling_model
    declared = call.caller.capabilities.items()
    capabilities = {k: v for k, v in declared if k not in RELAYED or getattr(entry, k)}
    if model:
        capabilities["sampling"] = RELAYED["sampling"]
    call = replace(call, caller=replace(call.caller, capabilities=capabilities))
    for _ in range(MAX_ROUNDS):
        outcome = await inner(call)
        if not isinstance(outcome, InputRequired):
            if "taskId" in outcome:
                _check(server, field(outcome, "inputRequests", dict[str, Question], {}).values())
            return outcome
        ours = {key: q for key, q in outcome.questions.items() if q.method == SAMPLE}
        answers: Answers = {}
        try:
            _check(server, outcome.questions.values())
            if not (model and ours):
                return outcome
            await answer_all(ours, partial(sampler, model), answers)
            exchange_of(call).note(f"The model {model} answered a sampling request.")
            if others := {key: q for key, q in outcome.questions.items() if key not in ours}:
                return replace(outcome, questions=others, kept={"answers": for_the_wire(answers)})
        except BaseException:
            if outcome.waiting:
                outcome.waiting.abandon()
            raise
        call = replace(call, answers=answers, state=outcome.state)
    if isinstance(outcome, InputRequired) and outcome.waiting:
        outcome.waiting.abandon()
    raise MCPError(f"{server.key} was still asking after the limit of {MAX_ROUNDS} rounds.")
