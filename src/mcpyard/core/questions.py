"""The caller's side of a call with several rounds: answering questions, and following a task."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from mcpyard.core.call import (
    Answers,
    Call,
    Caller,
    Handler,
    InputRequired,
    Outcome,
    Question,
    Result,
    result_of,
)
from mcpyard.core.sealing import invalid_state
from mcpyard.wire import methods
from mcpyard.wire.errors import MISSING_CAPABILITY, MCPError, missing_capability, unknown_method
from mcpyard.wire.fields import Fields, RawFields, encode, field, required
from mcpyard.wire.jsonrpc import ErrorObject

MAX_ROUNDS = 100
_MAX_AT_ONCE = 1024
_PAUSE_WITHOUT_QUESTIONS = 0.05
_FIRST_POLL = 0.02
_LONGEST_POLL = 30.0
_CANCEL_SECONDS = 2

Answerer = Callable[[Question], Awaitable[Fields]]
_State = tuple[list[str], str | None]  # The keys that we owe an answer, and the server's own state.


def refusal(caller: Caller, question: Question) -> MCPError | None:
    """Why the caller cannot be asked this, or None if it can."""
    feature: str | None = None
    if question.method == methods.ELICIT:
        name, feature = "elicitation", field(question.params, "mode", str, "form")
    elif question.method == methods.SAMPLE:
        name, feature = "sampling", "tools" if question.params.get("tools") else None
    elif question.method == methods.LIST_ROOTS:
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
        asked = outcome.questions
        owed = [key for key, question in asked.items() if question.method == methods.LIST_ROOTS]
        others = {key: question for key, question in asked.items() if key not in owed}
        if others or not owed:
            return replace(outcome, questions=others, state=encode((owed, outcome.state)).decode())
        answers, state = {}, outcome.state
    raise MCPError(f"The server was still asking for roots after {MAX_ROUNDS} rounds.")


def is_task(result: Result) -> bool:
    return "taskId" in result and field(result, "resultType", str) == "task"


def accepting_tasks(caller: Caller) -> Caller:
    extensions = {**field(caller.capabilities, "extensions", dict, {}), methods.TASKS_EXTENSION: {}}
    return replace(caller, capabilities=caller.capabilities | {"extensions": extensions})


def task_call(call: Call, method: str, task_id: str) -> Call:
    caller = accepting_tasks(call.caller)
    return Call(method, {"taskId": task_id}, caller, timeout=call.timeout, exchange=call.exchange)


async def follow_task(handler: Handler, call: Call, task_id: str, answer: Answerer) -> Result:
    """Poll until the task ends, answering its questions on the way."""
    answered: set[str] = set()
    pause = _FIRST_POLL
    while True:
        task = await result_of(handler, task_call(call, methods.GET_TASK, task_id))
        status = required(task, "status", str)
        if status == "completed":
            return required(task, "result", RawFields)
        if status == "failed":
            error = required(task, "error", ErrorObject)
            raise MCPError(error.message, error.code, error.data)
        if status == "cancelled":
            raise MCPError("The task was cancelled.")
        asked = field(task, "inputRequests", dict[str, Question], {})
        if fresh := {key: question for key, question in asked.items() if key not in answered}:
            answers: Answers = {}
            await answer_all(fresh, answer, answers)
            update = task_call(call, methods.UPDATE_TASK, task_id)
            await handler(replace(update, answers=for_the_wire(answers)))
            answered.update(fresh)
            pause = _FIRST_POLL
            continue
        # The server's interval holds from the second poll on, so a short task is not kept waiting.
        await asyncio.sleep(pause)
        interval = field(task, "pollIntervalMs", float, 1000) / 1000
        pause = min(max(interval, _FIRST_POLL), _LONGEST_POLL)


async def carry_through(handler: Handler, call: Call, answer: Answerer) -> Result:
    """Take a call to its final result, through questions and, if the server insists, a task.

    Tasks are not offered up front, because a task reports neither progress nor logs.
    """
    try:
        return await converse(handler, call, answer)
    except MCPError as error:
        if error.code != MISSING_CAPABILITY or methods.TASKS_EXTENSION not in str(error.data):
            raise
    result = await converse(handler, replace(call, caller=accepting_tasks(call.caller)), answer)
    return await finish_task(handler, call, result, answer) if is_task(result) else result


async def finish_task(handler: Handler, call: Call, task: Result, answer: Answerer) -> Result:
    """Follow a task that nobody else knows of, and so cancel it if we give up."""
    task_id = required(task, "taskId", str)
    try:
        return await follow_task(handler, call, task_id, answer)
    except BaseException:
        with suppress(MCPError, TimeoutError):
            async with asyncio.timeout(_CANCEL_SECONDS):
                await handler(task_call(call, methods.CANCEL_TASK, task_id))
        raise
