"""An A2A agent that is built with the official SDK alone. It shouts what it is sent."""

import asyncio
import socket
import threading

import uvicorn
from a2a import types
from a2a.helpers import new_task_from_user_message, new_text_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from starlette.applications import Starlette
from starlette.responses import Response


class _Handler(DefaultRequestHandler):
    async def on_get_task(self, params, context):
        task = await super().on_get_task(params, context)
        self.agent_executor.polled.add(task.history[0].parts[0].text)
        return task


class OutsideAgent(AgentExecutor):
    key = "the-partners-key"

    def __init__(self):
        self.jobs, self.cancelled, self.released, self.polled = [], [], set(), set()
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.origin = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        door = types.AgentInterface(
            url=f"{self.origin}/rpc", protocol_binding="JSONRPC", protocol_version="1.0"
        )
        card = types.AgentCard(
            name="crier",
            description="Shouts.",
            version="1",
            supported_interfaces=[door],
            capabilities=types.AgentCapabilities(streaming=False),
            default_input_modes=["text/plain"],
            default_output_modes=["text/plain"],
            skills=[types.AgentSkill(id="cry", name="cry", description="Capitals.", tags=["cry"])],
        )
        handler = _Handler(self, InMemoryTaskStore(), card)
        routes = [*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/rpc")]
        app = Starlette(routes=routes)

        async def guarded(scope, receive, send):
            is_known = (b"x-key", self.key.encode()) in scope["headers"]
            is_open = is_known or scope["method"] == "GET"
            await (app if is_open else Response(status_code=401))(scope, receive, send)

        config = uvicorn.Config(guarded, log_config=None, lifespan="off", ws="none", loop="asyncio")
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=[[self._socket]], daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exc_info):
        self._server.should_exit = True
        self._thread.join(5)

    async def execute(self, context, event_queue):
        job = context.get_user_input()
        self.jobs.append(job)
        if job.startswith("Quickly"):
            await event_queue.enqueue_event(new_text_message(job.upper()))
            return
        await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await task.start_work()
        while job.startswith("Wait") and job not in self.released:
            await asyncio.sleep(0.02)
        if job.startswith("Fail"):
            await task.failed(task.new_agent_message([new_text_part("Lost my voice.")]))
        elif job.startswith("Ask"):
            await task.requires_input(task.new_agent_message([new_text_part("How loud?")]))
        else:
            await task.add_artifact([new_text_part(job.upper())])
            await task.complete()

    async def cancel(self, context, event_queue):
        self.cancelled.append(context.current_task.history[0].parts[0].text)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()
