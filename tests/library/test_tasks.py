import asyncio

import pytest

from mcpyard import Call, Caller, Client, Context, MCPError, Server, ToolError
from mcpyard.core.call import Identity
from tests.support.programs import OLD


async def test_a_task_outlives_its_client(server):
    begun, finish = asyncio.Event(), asyncio.Event()

    @server.tool(task="optional")
    async def bake(ctx: Context, loaves: int) -> int:
        ctx.progress(1, 2, "rising")
        begun.set()
        await finish.wait()
        return loaves

    async with server:
        async with Client(server) as client:
            task = await client.start_task("bake", {"loaves": 2})
            await begun.wait()
            state = await task.state()
            assert (state.status, state.status_message) == ("working", "rising")
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(task.result(), 0.01)
        finish.set()
        async with Client(server) as client:
            again = client.task(task.id)
            assert (await again.result()).structured_content == {"result": 2}
            assert (await again.state()).status == "completed"
            with pytest.raises(MCPError, match="no such task"):
                await client.task("other").state()


@pytest.mark.parametrize("task", ["optional", "required"])
async def test_a_plain_call_gets_the_result_from_one_run(server, connect, task):
    runs = []

    @server.tool(task=task)
    async def bake(ctx: Context) -> bool:
        runs.append(1)
        return await ctx.confirm("Is the oven hot?")

    async with connect(server, on_elicit=lambda request: True) as client:
        assert (await client.call_tool("bake")).text == "true"
    assert runs == [1]


async def test_what_does_not_become_a_task_has_the_same_handle(server):
    server.tool(lambda: "quick", name="quick")
    server.tool(lambda count: "slow", name="slow", task="optional")
    async with Client(server) as new, Client(server, protocol=OLD) as old:
        for task, text in [
            (await new.start_task("quick"), "quick"),
            (await old.start_task("slow", {"count": 1}), "slow"),
            (await new.start_task("slow"), "`count` is missing"),
        ]:
            await task.cancel()
            assert (task.id, (await task.state()).status) == (None, "completed")
            assert text in (await task.result()).text


async def test_cancelling(server):
    stopped = asyncio.Event()

    @server.tool
    async def forever(ctx: Context):
        assert await ctx.become_task()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    async with Client(server) as client:
        task = await client.start_task("forever")
        await task.cancel()
        await stopped.wait()
        assert (await task.state()).status == "cancelled"
        with pytest.raises(MCPError, match="cancelled"):
            await task.result()


async def test_failures(server):
    @server.tool(task="required")
    def fail(how: int):
        raise [ToolError("Burnt."), ValueError("hunter2"), MCPError("No.", 42)][how]

    async with Client(server) as client:
        tasks = [await client.start_task("fail", {"how": how}) for how in range(3)]
        assert (await tasks[0].result()).text == "Burnt."
        assert "failed unexpectedly" in (await tasks[1].result()).text
        with pytest.raises(MCPError, match="No") as caught:
            await tasks[2].result()
        assert (caught.value.code, (await tasks[2].state()).status) == (42, "failed")


async def test_a_question_that_nobody_answers_ends_the_task():
    server, ended = Server("test", question_timeout=0.01), asyncio.Event()

    @server.tool(task="required")
    async def ask(ctx: Context):
        try:
            await ctx.confirm("Anyone?")
        finally:
            ended.set()

    async with Client(server, on_elicit=lambda request: True) as client:
        task = await client.start_task("ask")
        await ended.wait()
        assert "no answer came in time" in (await task.result()).text


async def test_a_task_belongs_to_whoever_started_it(server):
    server.tool(lambda: "mine", name="work", task="required")
    capabilities = {"extensions": {"io.modelcontextprotocol/tasks": {}}}
    ann, bob = (Caller(Identity(name), capabilities) for name in ("ann", "bob"))
    async with server:
        task = {"taskId": (await server(Call("tools/call", {"name": "work"}, ann)))["taskId"]}
        for method in ("tasks/get", "tasks/update", "tasks/cancel"):
            with pytest.raises(MCPError, match="no such task"):
                await server(Call(method, task, bob))
        assert (await server(Call("tasks/get", task, ann)))["status"] != "cancelled"
