"""Tasks through the hub. An id names its server, and works only for the principal that got it."""

import hmac

from msgspec.structs import replace

from mcpyard.core.call import Call, Outcome, Question, Result
from mcpyard.core.stamps import unstamped
from mcpyard.hub.guards.guards import Guards
from mcpyard.hub.guards.questions import check_questions
from mcpyard.hub.upstream import Upstream
from mcpyard.hub.workspace import Window
from mcpyard.wire import errors, methods
from mcpyard.wire.fields import RawFields, field, required

_LONGEST_TASK_SECONDS = 24 * 3600.0


class Tasks:
    def __init__(self, window: Window, guards: Guards) -> None:
        self._window = window
        self._guards = guards

    def _public_id(self, key: str, own_id: str) -> str:
        marker = self._window.view.markers.get(key, "")
        tag = self._guards.sealer.tag(ascii((self._window.workspace.scope.principal, key, own_id)))
        return f"{marker}{own_id}.{tag}"

    def publish(self, upstream: Upstream, task: Result) -> None:
        """The server's process must live as long as the task does."""
        asked = field(task, "inputRequests", dict[str, Question], {})
        check_questions(upstream.key, upstream.entry, asked.values())
        own_id = required(task, "taskId", str)
        task["taskId"] = self._guards.stamp + self._public_id(upstream.key, own_id)
        if field(task, "status", str) in ("working", "input_required"):
            lifetime = field(task, "ttlMs", float, _LONGEST_TASK_SECONDS * 1000) / 1000
            upstream.keep_for(min(lifetime, _LONGEST_TASK_SECONDS))

    def _locate(self, task_id: str) -> tuple[Upstream, str]:
        task_id = unstamped(task_id)
        for key, marker in self._window.view.markers.items():
            own_id = task_id.removeprefix(marker).rpartition(".")[0]
            if hmac.compare_digest(task_id.encode(), self._public_id(key, own_id).encode()):
                return self._window.workspace.upstreams[key], own_id
        raise errors.unknown_task()

    async def manage(self, call: Call) -> Outcome:
        if not call.caller.has_extension(methods.TASKS_EXTENSION):
            raise errors.needs_tasks()
        upstream, own_id = self._locate(required(call.params, "taskId", str))
        params = {k: v for k, v in call.params.items() if k.casefold() != "taskid"}
        inner = replace(call, params=params | {"taskId": own_id})
        outcome = await self._guards.forward(self._window.workspace, upstream, None, call, inner)
        if isinstance(outcome, dict) and "taskId" in outcome:
            self.publish(upstream, outcome)
            if result := field(outcome, "result", RawFields):
                self._window.view.relink(upstream.key, result)
                outcome["result"] = result
        return outcome
