"""The questions that a server may put, and those that the hub answers for its client."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from msgspec.structs import replace

from mcpyard.config.model import ServerEntry
from mcpyard.core.call import Answers, Call, Handler, InputRequired, Outcome, Question
from mcpyard.core.questions import MAX_ROUNDS, answer_all, for_the_wire, supports
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import Fields
from mcpyard.wire.methods import ELICIT, SAMPLE

Sampler = Callable[[str, Call, Question], Awaitable[Fields]]
"""Answers a sampling request with the model of that name."""

_RELAYED: Fields = {"sampling": {"tools": {}}, "elicitation": {"form": {}, "url": {}}}


def _turned_off(entry: ServerEntry) -> dict[str, str]:
    switches = {SAMPLE: ("sampling", entry.sampling), ELICIT: ("elicitation", entry.elicitation)}
    return {method: name for method, (name, is_on) in switches.items() if not is_on}


def relayed_capabilities(entry: ServerEntry) -> Fields:
    """An old server is told these once. What the caller of the moment cannot take is declined."""
    return {
        name: value for name, value in _RELAYED.items() if name not in _turned_off(entry).values()
    }


def check_questions(key: str, entry: ServerEntry, questions: Iterable[Question]) -> None:
    for question in questions:
        if name := _turned_off(entry).get(question.method):
            raise MCPError(f'{key} asked for {name}, but its entry has "{name}": false.')


async def ask_carefully(
    server: Handler, key: str, entry: ServerEntry, sampler: Sampler | None, call: Call
) -> tuple[Outcome, dict[str, Fields]]:
    """The outcome, and the hub's own answers to send along with the client's in the next round."""
    model = (
        None if supports(call.caller, "sampling") or not entry.sampling else entry.sampling_model
    )
    hidden = _turned_off(entry).values()
    capabilities = {k: v for k, v in call.caller.capabilities.items() if k not in hidden}
    if model and sampler:
        capabilities["sampling"] = _RELAYED["sampling"]
    inner = replace(call, caller=replace(call.caller, capabilities=capabilities))
    for _ in range(MAX_ROUNDS):
        outcome = await server(inner)
        if not isinstance(outcome, InputRequired):
            return outcome, {}
        ours = {k: q for k, q in outcome.questions.items() if q.method == SAMPLE}
        answers: Answers = {}
        try:
            check_questions(key, entry, outcome.questions.values())
            if not (model and sampler and ours):
                return outcome, {}
            await answer_all(ours, partial(sampler, model, call), answers)
            if call.exchange:
                call.exchange.notes += (f"The model {model} answered a sampling request.",)
            outcome.questions = {k: q for k, q in outcome.questions.items() if k not in ours}
            if outcome.questions:
                return outcome, for_the_wire(answers)
        except BaseException:
            if outcome.waiting:
                outcome.waiting.abandon()
            raise
        inner = replace(inner, answers=answers, state=outcome.state)
    if isinstance(outcome, InputRequired) and outcome.waiting:
        outcome.waiting.abandon()
    raise MCPError(f"{key} was still asking after the limit of {MAX_ROUNDS} rounds.")
