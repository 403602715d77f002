"""The server's side of the tasks extension. Tasks live in this process's memory."""

import asyncio
import os
from datetime import UTC, datetime

from mcpyard.core.call import Call, Result
from mcpyard.core.parking import LiveCall
from mcpyard.wire import methods
from mcpyard.wire.errors import MCPError, needs_tasks, unknown_task
from mcpyard.wire.fields import Fields, field, present, required
from mcpyard.wire.jsonrpc import error_object

MAX_TASKS = 10_000
KEPT_SECONDS = 3600
_POLL_MS = 500


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class ServerTask(LiveCall):
    """A live call whose caller comes by to look, instead of waiting."""

    __slots__ = ("age", "cancelled", "created", "id", "message", "started", "updated")

    def begin(self) -> None:
        self.id = os.urandom(24).hex()
        self.created = self.updated = _now()
        self.started = asyncio.get_running_loop().time()
        self.message: str | None = None
        self.cancelled = False
        self.age = 0.0

    def emit(self, method: str, params: Fields) -> None:
        if method == methods.PROGRESS and self.outcome is None:
            of_total = f" of {params['total']:g}" if "total" in params else ""
            self.message = field(params, "message", str, f"{params['progress']:g}{of_total}")
            self.updated = _now()

    def _wake(self) -> None:
        self.updated = _now()

    def describe(self) -> Result:
        # It is kept for a time after it ends, so its lifetime grows while it runs.
        if self.outcome is None:
            self.age = asyncio.get_running_loop().time() - self.started
        status, details = self._status()
        return present(
            taskId=self.id,
            status=status,
            createdAt=self.created,
            lastUpdatedAt=self.updated,
            ttlMs=(int(self.age) + KEPT_SECONDS) * 1000,
            pollIntervalMs=_POLL_MS,
            **details,
        )

    def _status(self) -> tuple[str, Fields]:
        if self.cancelled:
            return "cancelled", {}
        if isinstance(self.outcome, MCPError):
            return "failed", {
                "error": error_object(self.outcome),
                "statusMessage": str(self.outcome),
            }
        if self.outcome is not None:
            return "completed", {"result": {"resultType": "complete", **self.outcome}}
        if self.open:
            return "input_required", {"inputRequests": self.questions}
        return "working", {"statusMessage": self.message}


class TaskTable:
    def __init__(self) -> None:
        self._tasks: dict[str, ServerTask] = {}

    def __contains__(self, task_id: str) -> bool:
        return task_id in self._tasks

    def add(self, task: ServerTask) -> None:
        if len(self._tasks) >= MAX_TASKS:
            ended = [t for t in self._tasks.values() if t.outcome is not None]
            if not ended:
                raise MCPError(f"{MAX_TASKS} tasks are already running, which is the limit.")
            # One who starts task after task must not push out the results of others.
            principal = task.call.caller.principal
            own = (t for t in ended if t.call.caller.principal == principal)
            del self._tasks[next(own, ended[0]).id]
        task.begin()
        self._tasks[task.id] = task

    def retire(self, task: ServerTask) -> None:
        loop = asyncio.get_running_loop()
        task.age = loop.time() - task.started
        loop.call_later(KEPT_SECONDS, self._tasks.pop, task.id, None)

    def handle(self, call: Call) -> Result:
        if not call.caller.has_extension(methods.TASKS_EXTENSION):
            raise needs_tasks()
        task = self._tasks.get(required(call.params, "taskId", str))
        if task is None or task.call.caller.principal != call.caller.principal:
            raise unknown_task()
        if call.method == methods.GET_TASK:
            return task.describe()
        if call.method == methods.UPDATE_TASK:
            task.answer(call.answers or {})
            task.updated = _now()
        elif task.outcome is None:
            task.cancelled = True
            task.abandon()
        return {}

    def clear(self) -> None:
        self._tasks.clear()
