"""Answering a server's question about roots ourselves, so that the caller never sees it."""

import msgspec
from msgspec.structs import replace

from mcpyard.core.call import Answers, Call, Handler, InputRequired, Outcome
from mcpyard.core.questions import MAX_ROUNDS
from mcpyard.core.sealing import invalid_state
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import Fields, encode
from mcpyard.wire.methods import LIST_ROOTS

_State = tuple[list[str], str | None]  # The keys that we owe an answer, and the server's own state.


def other_than_roots(answers: Answers) -> Answers:
    """A client can send answers that nobody asked it for."""
    return {key: a for key, a in answers.items() if isinstance(a, MCPError) or "roots" not in a}


async def answering_roots(handler: Handler, call: Call, roots: list[Fields]) -> Outcome:
    """Where other questions come in the same round, ours are answered along with the caller's."""
    owed: list[str] = []
    state = None
    if call.state is not None:
        try:
            owed, state = msgspec.json.decode(call.state, type=_State)
        except msgspec.DecodeError:
            raise invalid_state() from None
    caller = replace(call.caller, capabilities=call.caller.capabilities | {"roots": {}})
    answers = other_than_roots(call.answers or {})
    for _ in range(MAX_ROUNDS):
        answers |= {key: {"roots": roots} for key in owed}
        outcome = await handler(replace(call, caller=caller, answers=answers or None, state=state))
        if not isinstance(outcome, InputRequired):
            return outcome
        owed = [key for key, question in outcome.questions.items() if question.method == LIST_ROOTS]
        others = {key: question for key, question in outcome.questions.items() if key not in owed}
        if others or not owed:
            return replace(outcome, questions=others, state=encode((owed, outcome.state)).decode())
        answers, state = {}, outcome.state
    raise MCPError(f"The server was still asking for roots after {MAX_ROUNDS} rounds.")
