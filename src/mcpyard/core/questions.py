"""Who can answer a question, and the loop that answers them until a call is done."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from mcpyard.core.call import Answers, Call, Handler, InputRequired, Question, Result
from mcpyard.core.caller import Caller
from mcpyard.wire.errors import MCPError, missing_capability, unknown_method
from mcpyard.wire.fields import Fields, field
from mcpyard.wire.methods import ELICIT, LIST_ROOTS, SAMPLE

MAX_ROUNDS = 100
_MAX_AT_ONCE = 1024
_PAUSE_WITHOUT_QUESTIONS = 0.05

Answerer = Callable[[Question], Awaitable[Fields]]


def refusal(caller: Caller, question: Question) -> MCPError | None:
    """Why the caller cannot be asked this, or None if it can."""
    feature: str | None = None
    if question.method == ELICIT:
        name, feature = "elicitation", field(question.params, "mode", str, "form")
    elif question.method == SAMPLE:
        name, feature = "sampling", "tools" if question.params.get("tools") else None
    elif question.method == LIST_ROOTS:
        name = "roots"
    else:
        return unknown_method(question.method)
    if supports(caller, name, feature):
        return None
    required: dict[str, Any] = {name: {feature: {}} if feature else {}}
    return missing_capability(required, f"{name} ({feature})" if feature else name)


def supports(caller: Caller, name: str, feature: str | None = None) -> bool:
    declared = caller.capabilities.get(name)
    if not isinstance(declared, dict):
        return False
    # Elicitation that names no mode means forms.
    return feature is None or feature in declared or (feature == "form" and "url" not in declared)


async def converse(handler: Handler, call: Call, answer: Answerer) -> Result:
    """Repeat the call with answers to its questions until it has a result."""
    for round_number in range(MAX_ROUNDS):
        outcome = await handler(call)
        if not isinstance(outcome, InputRequired):
            return outcome
        try:
            if round_number == MAX_ROUNDS - 1:
                raise MCPError(f"The call was still asking after the limit of {MAX_ROUNDS} rounds.")
            if not outcome.questions:
                await asyncio.sleep(min(_PAUSE_WITHOUT_QUESTIONS * round_number, 1))
            answers = await _answer_round(outcome, answer)
        except BaseException:
            if outcome.waiting:
                outcome.waiting.abandon()
            raise
        call = replace(call, answers=answers or None, state=outcome.state)
    raise AssertionError("unreachable")


async def _answer_round(asked: InputRequired, answer: Answerer) -> Answers:
    answers: Answers = {}
    everything = asyncio.ensure_future(answer_all(asked.questions, answer, answers))
    watched: list[asyncio.Future[None]] = [everything]
    if asked.waiting:
        watched.append(asyncio.ensure_future(asked.waiting.moved_on()))
    try:
        done, _ = await asyncio.wait(watched, return_when=asyncio.FIRST_COMPLETED)
        for failure in [task.exception() for task in done]:
            if failure:
                raise failure
    finally:
        for task in watched:
            task.cancel()
        await asyncio.gather(*watched, return_exceptions=True)
    return answers


async def answer_all(questions: dict[str, Question], answer: Answerer, answers: Answers) -> None:
    """Fill `answers` as they come, so that those already given outlive a cancellation."""
    if len(questions) > _MAX_AT_ONCE:
        raise MCPError(f"The server's questions are over the limit of {_MAX_AT_ONCE} at once.")

    async def answer_one(key: str, question: Question) -> None:
        try:
            answers[key] = await answer(question)
        except MCPError as error:
            answers[key] = error

    try:
        async with asyncio.TaskGroup() as group:
            for key, question in questions.items():
                group.create_task(answer_one(key, question))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


def for_the_wire(answers: Answers) -> Fields:
    """`inputResponses` cannot carry an error, so one that was given as an answer ends the call."""
    for answer in answers.values():
        if isinstance(answer, MCPError):
            raise answer
    return answers
