"""The caller's side of the tasks extension: following a task to its result."""

import asyncio
from contextlib import suppress

from msgspec.structs import replace

from mcpyard.core.call import Answers, Call, Handler, Question, Result, result_of
from mcpyard.core.caller import Caller
from mcpyard.core.questions import Answerer, answer_all, converse, for_the_wire
from mcpyard.wire.errors import MISSING_CAPABILITY, MCPError
from mcpyard.wire.fields import RawFields, field, required
from mcpyard.wire.jsonrpc import ErrorObject
from mcpyard.wire.methods import CANCEL_TASK, GET_TASK, TASKS_EXTENSION, UPDATE_TASK

_FIRST_POLL = 0.02
_LONGEST_POLL = 30.0
_CANCEL_SECONDS = 2


def is_task(result: Result) -> bool:
    return "taskId" in result and field(result, "resultType", str) == "task"


def accepting_tasks(caller: Caller) -> Caller:
    extensions: dict[str, object] = field(caller.capabilities, "extensions", dict, {}) | {
        TASKS_EXTENSION: {}
    }
    return replace(caller, capabilities=caller.capabilities | {"extensions": extensions})


def task_call(call: Call, method: str, task_id: str) -> Call:
    caller = accepting_tasks(call.caller)
    return Call(method, {"taskId": task_id}, caller, timeout=call.timeout, exchange=call.exchange)


async def follow_task(handler: Handler, call: Call, task_id: str, answer: Answerer) -> Result:
    """Poll until the task ends, answering its questions on the way."""
    answered: set[str] = set()
    pause = _FIRST_POLL
    while True:
        task = await result_of(handler, task_call(call, GET_TASK, task_id))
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
            update = task_call(call, UPDATE_TASK, task_id)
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
        if error.code != MISSING_CAPABILITY or TASKS_EXTENSION not in str(error.data):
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
                await handler(task_call(call, CANCEL_TASK, task_id))
        raise
