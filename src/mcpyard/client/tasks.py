"""A handle on long work at a server."""

from mcpyard.client.answering import typed
from mcpyard.client.results import tool_result
from mcpyard.core.call import Call, Handler, Result, result_of
from mcpyard.core.questions import Answerer
from mcpyard.core.tasks import follow_task, task_call
from mcpyard.wire.methods import CANCEL_TASK, GET_TASK
from mcpyard.wire.types import TaskState, ToolResult


class Task:
    """`id` is None if the server answered at once, instead of starting a task."""

    def __init__(self, handler: Handler, call: Call, answer: Answerer, begun: str | Result) -> None:
        self.id = begun if isinstance(begun, str) else None
        self._begun = begun
        self._handler = handler
        self._call = call
        self._answer = answer

    async def state(self) -> TaskState:
        if self.id is None:
            return TaskState("", "completed", "", "")
        return typed(
            await result_of(self._handler, task_call(self._call, GET_TASK, self.id)), TaskState
        )

    async def result(self) -> ToolResult:
        """Wait for the end, answering questions on the way. Giving up leaves the task running."""
        if not isinstance(self._begun, str):
            return tool_result(self._begun)
        return tool_result(await follow_task(self._handler, self._call, self._begun, self._answer))

    async def cancel(self) -> None:
        if self.id is not None:
            await self._handler(task_call(self._call, CANCEL_TASK, self.id))
