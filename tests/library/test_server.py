"""What surrounds the functions: lifespan, middleware, time limits, changes, paging and mounting."""

import asyncio
import threading
from contextlib import asynccontextmanager

import pytest

import mcpyard
from mcpyard import CallTimeout, Change, Client, Context, MCPError, Server, ToolError
from mcpyard.types import Icon


def nothing(): ...


def living(name, events):
    @asynccontextmanager
    async def lifespan(server):
        events.append(f"{server.name} up")
        async with asyncio.TaskGroup():  # Must be left by the task that entered it.
            yield f"{name}'s state"
        events.append(f"{server.name} down")

    server = Server(name, lifespan=lifespan)

    @server.tool
    def state(ctx: Context[str]):
        return ctx.state

    return server


def test_every_public_name_can_be_imported():
    assert all(getattr(mcpyard, name) for name in dir(mcpyard))
    assert not hasattr(mcpyard, "FastMCP")


async def test_a_server_introduces_itself(connect):
    icons = [Icon("https://example.com/a.png")]
    server = Server("a", version="2", title="A", instructions="Be kind.", icons=icons)
    async with connect(server) as client:
        assert client.instructions == "Be kind."
        info = {"name": "a", "version": "2", "title": "A", "icons": [{"src": icons[0].src}]}
        assert client.server_info == info


async def test_clients_share_one_lifespan_and_a_later_one_starts_it_again(connect):
    events = []
    server = living("a", events)
    first, second = await asyncio.gather(*(connect(server).__aenter__() for _ in range(2)))
    await first.close()
    assert (await second.call_tool("state")).text == "a's state"
    await second.close()
    assert events == ["a up", "a down"]
    async with connect(server):
        assert events == ["a up", "a down", "a up"]


async def test_a_lifespan_that_fails_raises_and_can_be_tried_again():
    faults = [OSError("no database")]

    async def lifespan(server):
        if faults:
            raise faults.pop()
        yield

    server = Server("a", lifespan=lifespan)
    with pytest.raises(OSError, match="no database"):
        await Client(server).__aenter__()
    async with Client(server) as client:
        assert await client.list_tools() == []


async def test_middleware_nests_in_order_and_is_set_up_once(server, connect):
    events = []
    server.tool(nothing)

    def layer(name):
        def middleware(inner):
            events.append(f"make {name}")

            async def handle(call):
                if call.method != "tools/call":
                    return await inner(call)
                events.append(f"{name} in")
                outcome = await inner(call)
                events.append(f"{name} out")
                return outcome

            return handle

        return middleware

    server.middleware(layer("a"))
    server.middleware(layer("b"))
    async with connect(server) as client:
        await client.call_tool("nothing")
    assert events == ["make a", "make b", "a in", "b in", "b out", "a out"]


async def test_middleware_can_refuse_rewrite_and_filter(server, connect, caplog):
    inner_server = Server("inner")
    inner_server.tool(nothing, name="secret")
    server.mount(inner_server, "in")
    server.tool(lambda text: text, name="echo")

    @server.middleware
    def guard(inner):
        async def handle(call):
            if call.method == "tools/list":
                page = await inner(call)
                return page | {"tools": [t for t in page["tools"] if "secret" not in t.name]}
            if call.param("name") == "in__secret":
                raise ToolError("Not for you.")
            if call.param("name") == "crash":
                raise ValueError("hunter2")
            return await inner(call.with_params(arguments={"text": "rewritten"}))

        return handle

    async with connect(server) as client:
        assert [tool.name for tool in await client.list_tools()] == ["echo"]
        assert (await client.call_tool("echo")).text == "rewritten"
        refused = await client.call_tool("in__secret")
        assert (refused.is_error, refused.text) == (True, "Not for you.")
        with pytest.raises(MCPError, match=r"^Internal error"):
            await client.call_tool("crash")
    assert "hunter2" in caplog.text


async def test_time_limits(connect):
    server, release, cancelled = Server("a", timeout=0.02), threading.Event(), []

    @server.prompt
    @server.tool
    async def hang():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(True)

    @server.tool
    def block(ctx: Context):
        release.wait(30)

    @server.tool(timeout=30)
    async def patient():
        await asyncio.sleep(0.05)

    async with connect(server) as client:
        for name in ("hang", "block"):
            result = await client.call_tool(name)
            assert result.is_error
            assert "time limit of 0.02 s" in result.text
        release.set()
        with pytest.raises(MCPError, match="time limit"):
            await client.get_prompt("hang")
        assert not (await client.call_tool("patient")).is_error
    assert cancelled == [True, True]


@pytest.mark.parametrize("with_context", [False, True])
async def test_a_client_that_gives_up_cancels_the_function(server, connect, with_context, caplog):
    cancelled = asyncio.Event()

    async def hang():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    async def hang_with(ctx: Context):
        await hang()

    server.tool(hang_with if with_context else hang, name="hang")
    async with connect(server) as client:
        with pytest.raises(CallTimeout):
            await client.call_tool("hang", timeout=0.05)
        await cancelled.wait()
    assert not caplog.records


async def test_components_come_and_go_while_running(server, connect):
    async with connect(server) as client, client.watch() as changes:
        for kind, name, add, remove, listing in [
            ("tools", "nothing", server.tool, server.remove_tool, client.list_tools),
            ("prompts", "nothing", server.prompt, server.remove_prompt, client.list_prompts),
            (
                "resources",
                "a://b",
                server.resource("a://b"),
                server.remove_resource,
                client.list_resources,
            ),
            (
                "resources",
                "a://{b}",
                server.resource("a://{b}"),
                server.remove_resource,
                client.list_resource_templates,
            ),
        ]:

            def nothing(b=""): ...

            await asyncio.to_thread(add, nothing)
            assert (await anext(changes), len(await listing())) == (Change(kind), 1)
            with pytest.raises(ValueError, match="already has"):
                add(nothing)
            remove(name)
            assert (await anext(changes), await listing()) == (Change(kind), [])
            with pytest.raises(KeyError, match="has no"):
                remove(name)


async def test_updates_reach_only_those_who_watch_that_resource(server, connect):
    inner = Server("inner")
    server.mount(inner, "in")
    async with connect(server) as client, client.watch("a://mine") as changes:
        inner.resource_updated("a://other")
        await asyncio.to_thread(inner.resource_updated, "a://mine")
        assert await anext(changes) == Change("resource", "a://mine")


async def test_lists_are_paged_across_mounts(connect):
    server, inner = Server("outer", page_size=2), Server("inner", page_size=1)
    for name in "abc":
        server.tool(nothing, name=name)
        inner.tool(nothing, name=name)
    server.mount(inner, "in")
    async with connect(server) as client:
        names = [tool.name for tool in await client.list_tools()]
        assert names == ["a", "b", "c", "in__a", "in__b", "in__c"]
        first = await client.request("tools/list")
        assert (len(first["tools"]), "nextCursor" in first) == (2, True)
        with pytest.raises(MCPError, match="not one of ours"):
            await client.request("tools/list", {"cursor": "-1"})
    with pytest.raises(ValueError, match="page_size"):
        Server("a", page_size=0)


async def test_a_mounted_server_keeps_all_that_it_has(connect):
    events, seen = [], set()
    outer, middle, inner = (living(name, events) for name in ("outer", "middle", "inner"))
    outer.mount(middle, "m")
    middle.mount(inner, "i")
    outer.resource("a://{name}", name="any")(lambda name: "outer's template")
    inner.resource("a://fixed", name="fixed")(lambda: "inner's resource")
    inner.resource("b://{name}", name="named")(lambda name: name)
    inner.prompt(lambda topic: topic, name="talk")
    inner.completion("talk", "topic")(lambda typed: ["topic"])
    inner.completion("b://{name}", "name")(lambda typed: ["name"])

    @inner.tool(task="required")
    async def ask(ctx: Context) -> bool:
        return await ctx.confirm("Sure?")

    @inner.middleware
    def notice(handler):
        async def handle(call):
            seen.add(call.param("name"))
            return await handler(call)

        return handle

    async with connect(outer, on_elicit=lambda request: True) as client:
        assert (await client.call_tool("m__state")).text == "middle's state"
        assert (await client.call_tool("m__i__state")).text == "inner's state"
        assert (await client.call_tool("m__i__ask")).text == "true"
        assert [prompt.name for prompt in await client.list_prompts()] == ["m__i__talk"]
        assert (await client.get_prompt("m__i__talk", {"topic": "tea"})).text == "tea"
        assert (await client.read_resource("a://fixed")).text == "inner's resource"
        assert (await client.read_resource("b://x")).text == "x"
        assert (await client.complete("m__i__talk", "topic")).values == ["topic"]
        assert (await client.complete("b://{name}", "name")).values == ["name"]
        with pytest.raises(MCPError, match="Did you mean m__i__ask"):
            await client.call_tool("ask")
    assert {"state", "ask", "talk"} <= seen
    assert events == [
        "outer up",
        "middle up",
        "inner up",
        "inner down",
        "middle down",
        "outer down",
    ]


def test_a_mount_never_hides_anything(server):
    inner, twin = Server("inner"), Server("twin")
    server.tool(nothing, name="in__a")
    inner.resource("a://b")(nothing)
    twin.resource("a://b")(nothing)
    server.mount(inner, "in")
    with pytest.raises(ValueError, match="test already has 'a://b'"):
        server.mount(twin, "twin")
    with pytest.raises(ValueError, match="test already has 'in__a'"):
        inner.tool(nothing, name="a")
    with pytest.raises(ValueError, match="inside itself"):
        inner.mount(server)


async def test_mounting_while_running(server):
    late, wrapper, stopped = Server("late"), Server("wrapper"), []
    wrapper.mount(living("deep", []))

    @late.tool(task="required")
    async def forever():
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append(True)

    async with Client(server) as client, client.watch() as changes:
        with pytest.raises(RuntimeError, match="mount it before serving"):
            server.mount(wrapper)
        server.mount(late)
        assert await anext(changes) == Change("tools")
        await client.start_task("forever")
    assert stopped


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        (lambda s: Server("a", version=1.0), "version must be text"),
        (lambda s: Server("a", timeout="5"), "timeout must be a number of seconds"),
        (lambda s: s.tool(nothing, timeout=-1), "timeout must be a number of seconds"),
        (lambda s: s.tool(nothing, annotations={"readonly": True}), "Known: .*readOnlyHint"),
        (lambda s: s.prompt(nothing, description=("a",)), "description must be text"),
        (lambda s: s.resource("a://b", title=1)(nothing), "title must be text"),
        (lambda s: s.mount("prefix", Server("b")), "The server comes first"),
    ],
)
def test_a_wrong_option_is_refused_where_it_is_written(server, slip, words):
    with pytest.raises(TypeError, match=words):
        slip(server)
