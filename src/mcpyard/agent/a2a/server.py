"""Each agent at /a2a/NAME. A task is a run of the queue, so it outlives the hub that took it."""

import logging
import os
from collections.abc import AsyncGenerator, MutableMapping
from datetime import timedelta
from typing import Any, NoReturn

from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.request_handlers.request_handler import RequestHandler, validate_request_params
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from a2a.types import Task, TaskState
from a2a.utils import errors
from starlette.requests import Request as StarletteRequest

from mcpyard.agent.a2a.client import DEPTH, all_text, text_of
from mcpyard.agent.runner import AgentRunner
from mcpyard.agent.service import RunRequest
from mcpyard.client.results import tool_result
from mcpyard.core.call import Call, Caller, Identity, result_of
from mcpyard.store.runs import MAX_KEPT, MAX_UNFINISHED, RunQuery
from mcpyard.store.transcripts import UNFINISHED, Run
from mcpyard.transport.http.asgi import HttpError, Request
from mcpyard.version import VERSION
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import encode
from mcpyard.wire.methods import CALL_TOOL, TOOLS

# The SDK logs a traceback for each malformed request, which its sender is told of anyway.
logging.getLogger("a2a").setLevel(logging.CRITICAL)

_CARD = ".well-known/agent-card.json"
_INFO = {"name": "a2a", "version": VERSION}
_LONGEST_CONTEXT = 128
_STATES = {
    "queued": TaskState.TASK_STATE_SUBMITTED,
    "running": TaskState.TASK_STATE_WORKING,
    "completed": TaskState.TASK_STATE_COMPLETED,
    "failed": TaskState.TASK_STATE_FAILED,
    "stopped": TaskState.TASK_STATE_FAILED,
    "cancelled": TaskState.TASK_STATE_CANCELED,
}


async def serve(runner: AgentRunner, request: Request, identity: Identity) -> None:
    name, _, rest = request.path.removeprefix("/a2a/").partition("/")
    tool = await _tool_for(runner, identity, name)
    if tool is None or rest not in ("", _CARD):  # Another's agent looks like none at all.
        raise HttpError(404, f"You have no agent at this path. A card is at /a2a/NAME/{_CARD}.")
    verb = "GET" if rest else "POST"
    if request.scope["method"] != verb:
        raise HttpError(405, f"Use {verb} here.", headers=[(b"allow", verb.encode())])
    if rest:
        description = runner.hub.config.settings.agents[name].description
        await request.reply(200, encode(agent_card_to_dict(_card(name, description, request))))
        return
    unread = [await request.json_body()]  # Here, since the SDK sets no limit to its size.

    async def receive() -> MutableMapping[str, Any]:
        return {"type": "http.request", "body": unread.pop()} if unread else await request.receive()

    rpc = JsonRpcDispatcher(_Tasks(runner, identity, name, tool), enable_v0_3_compat=True)
    response = await rpc.handle_requests(StarletteRequest(request.scope, receive))
    await response(request.scope, receive, request.send)


async def _tool_for(runner: AgentRunner, identity: Identity, name: str) -> str | None:
    """A caller may use an agent if the hub would show them its tool."""
    endpoint = await runner.hub.endpoint(Caller(identity))
    await endpoint.settle(TOOLS)
    config = runner.hub.config
    for public, offer in endpoint.view.offers[TOOLS].items():
        entry = config.servers.get(offer.key)
        if offer.name == name and entry and entry.builtin == "agents":
            return public if name in config.settings.agents else None
    return None


def _card(name: str, description: str | None, request: Request) -> types.AgentCard:
    scope, about = request.scope, description or f"The agent {name}."
    # Behind a proxy that ends TLS, a plain address would have the token sent in clear.
    is_proxied = request.headers.get("x-forwarded-proto", "").startswith("https")
    scheme = "https" if is_proxied else scope["scheme"]
    url = f"{scheme}://{request.headers['host']}{scope.get('root_path', '')}/a2a/{name}"
    bearer = types.HTTPAuthSecurityScheme(scheme="Bearer")
    return types.AgentCard(
        name=name,
        description=about,
        version=VERSION,
        supported_interfaces=[
            types.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version=version)
            for version in ("1.0", "0.3")
        ],
        capabilities=types.AgentCapabilities(streaming=True, push_notifications=False),
        security_schemes={"token": types.SecurityScheme(http_auth_security_scheme=bearer)},
        security_requirements=[types.SecurityRequirement(schemes={"token": types.StringList()})],
        default_input_modes=["text/plain", "application/json"],
        default_output_modes=["text/plain"],
        skills=[types.AgentSkill(id=name, name=name, description=about, tags=[name])],
    )


def _task(run: Run, context: str | None, history_length: int | None = None) -> Task:
    """It shows the job and the answer. The steps between may hold what the caller may not see."""
    ids = {"task_id": run.id, "context_id": context or run.id}
    task = Task(id=run.id, context_id=ids["context_id"])
    task.status.state = _STATES[run.status]
    task.status.timestamp.FromDatetime(run.began_at + timedelta(seconds=run.seconds))

    def message(suffix: str, role: types.Role, text: str) -> types.Message:
        parts = [types.Part(text=text)]
        return types.Message(message_id=f"{run.id}-{suffix}", role=role, parts=parts, **ids)

    if history_length != 0:
        task.history.append(message("job", types.Role.ROLE_USER, run.prompt))
    if run.error:
        task.status.message.CopyFrom(message("error", types.Role.ROLE_AGENT, run.error))
    if run.answer is not None:
        task.artifacts.add(artifact_id="answer", name="answer", parts=[types.Part(text=run.answer)])
    return task


def _history_length(params: Any) -> int | None:
    return params.history_length if params.HasField("history_length") else None


class _Tasks(RequestHandler):
    """One caller's tasks with one agent."""

    def __init__(self, runner: AgentRunner, identity: Identity, name: str, tool: str) -> None:
        self._runner = runner
        self._runs = runner.runs
        self._identity = identity
        self._tool = tool
        self._own = {"agent": name, "principal": identity.principal, "queue": runner.queue}

    async def _get(self, task_id: str, history_length: int | None = None) -> Task:
        if not await self._runs.is_of(task_id, **self._own):
            raise errors.TaskNotFoundError
        stored = await self._runs.get(task_id)
        return _task(stored.run, stored.job.context, history_length)

    async def _submit(self, params: types.SendMessageRequest) -> Task:
        """As a call of the agent's tool, so that policy, approval, rates and audit apply."""
        message = params.message
        if message.task_id:
            await self._get(message.task_id)
            raise errors.UnsupportedOperationError(
                "A task takes one message. To go on, send another with only its contextId."
            )
        if None in map(text_of, message.parts):
            raise errors.ContentTypeNotSupportedError("This agent takes text and JSON.")
        context = message.context_id or os.urandom(16).hex()
        if len(context) > _LONGEST_CONTEXT or not context.isprintable():
            raise errors.InvalidParamsError(f"A contextId has up to {_LONGEST_CONTEXT} characters.")
        depth = params.metadata.fields[DEPTH].number_value
        fields = {"name": self._tool, "arguments": {"prompt": all_text(message.parts)}}
        submission = RunRequest(context, int(min(depth, 100)) if depth > 0 else 0)
        call = Call(CALL_TOOL, fields, Caller(self._identity, info=_INFO), origin=submission)
        try:
            reason = tool_result(await result_of(self._runner.service.handler, call)).text
        except MCPError as error:
            reason = error.message
        if submission.run is None:
            raise errors.InvalidRequestError(reason)
        await self._runner.hub.changes.catch_up()
        return _task(submission.run, context)

    def _follow(self, task: Task) -> AsyncGenerator[Run, None]:
        return self._runs.follow(task.id, lambda: self._runner.service.draining)

    async def _events(self, task: Task) -> AsyncGenerator[Event, None]:
        yield task
        ids: dict[str, Any] = {"task_id": task.id, "context_id": task.context_id}
        state = task.status.state
        async for run in self._follow(task):
            now = _task(run, task.context_id)
            if now.status.state != state:
                state = now.status.state
                for artifact in now.artifacts:
                    yield types.TaskArtifactUpdateEvent(artifact=artifact, last_chunk=True, **ids)
                yield types.TaskStatusUpdateEvent(status=now.status, **ids)

    @validate_request_params
    async def on_message_send(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> Task:
        task = await self._submit(params)
        if not params.configuration.return_immediately:
            async for _ in self._follow(task):
                pass
        return await self._get(task.id, _history_length(params.configuration))

    @validate_request_params
    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event, None]:
        async for event in self._events(await self._submit(params)):
            yield event

    @validate_request_params
    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event, None]:
        task = await self._get(params.id)
        if task.status.state not in map(_STATES.get, UNFINISHED):
            raise errors.UnsupportedOperationError("The task has ended. Use GetTask.")
        async for event in self._events(task):
            yield event

    @validate_request_params
    async def on_get_task(self, params: types.GetTaskRequest, context: ServerCallContext) -> Task:
        return await self._get(params.id, _history_length(params))

    @validate_request_params
    async def on_cancel_task(
        self, params: types.CancelTaskRequest, context: ServerCallContext
    ) -> Task:
        await self._get(params.id)
        if (await self._runs.cancel(params.id)).status != "cancelled":
            raise errors.TaskNotCancelableError("The task has ended.")
        await self._runner.hub.changes.catch_up()
        return await self._get(params.id)

    @validate_request_params
    async def on_list_tasks(
        self, params: types.ListTasksRequest, context: ServerCallContext
    ) -> types.ListTasksResponse:
        size = params.page_size if params.HasField("page_size") else 50
        within = {"context": params.context_id} if params.context_id else {}
        runs = await self._runs.find(
            RunQuery(limit=MAX_KEPT + MAX_UNFINISHED), **self._own, **within
        )
        since = params.status_timestamp_after.ToNanoseconds() / 1e9
        ids = [
            run.id
            for run in runs
            if params.status in (TaskState.TASK_STATE_UNSPECIFIED, _STATES[run.status])
            and run.began_at.timestamp() + run.seconds >= since
        ]
        if not 1 <= size <= 100 or params.page_token not in ["", *ids]:
            raise errors.InvalidParamsError("Give a pageSize up to 100, and a pageToken of ours.")
        start = ids.index(params.page_token) if params.page_token else 0
        tasks = [await self._get(id, _history_length(params)) for id in ids[start : start + size]]
        following = "".join(ids[start + size : start + size + 1])
        return types.ListTasksResponse(
            tasks=tasks, next_page_token=following, page_size=size, total_size=len(ids)
        )

    async def on_get_extended_agent_card(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError("There is no extended card.")

    async def _refuse_pushing(self, params: Any, context: ServerCallContext) -> NoReturn:
        """It would have the hub send requests to an address of the caller's choice."""
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = _refuse_pushing
    on_get_task_push_notification_config = _refuse_pushing
    on_list_task_push_notification_configs = _refuse_pushing
    on_delete_task_push_notification_config = _refuse_pushing
