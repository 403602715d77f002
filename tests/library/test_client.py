import asyncio
import json
import shlex
from collections import Counter

import pytest

from mcpyard import (
    CallTimeout,
    Change,
    Client,
    ClientGroup,
    ConfigError,
    ConnectionFailed,
    Context,
    MCPError,
    Server,
)
from mcpyard.client.results import MAX_ENTRIES
from tests.support.programs import (
    KITCHEN,
    NEW,
    OLD,
    Served,
    entry,
    scripted,
    scripted_command,
    write_config,
)


def nothing(): ...


def counting(server):
    counts = Counter()

    @server.middleware
    def count(inner):
        async def handle(call):
            counts[call.method] += 1
            return await inner(call)

        return handle

    return counts


def methods_in(journal):
    return Counter(json.loads(line).get("method") for line in journal.read_text().splitlines())


async def test_results_are_kept_until_the_server_reports_a_change():
    server, note = Server("a", cache_seconds=600), ["first\nsecond"]
    server.resource("a://note", name="note")(lambda: note[-1])
    counts = counting(server)
    async with Client(server) as client, client.watch() as lists, client.watch("a://note") as notes:
        assert [await client.list_tools() for _ in range(3)] == [[], [], []]
        assert (await client.read_resource("a://note", lines=1)).text == "first\n"
        assert (await client.read_resource("a://note")).text == "first\nsecond"
        assert (await client.read_resource("a://note", lines=range(1, 2))).text == "second"
        assert (counts["tools/list"], counts["resources/read"]) == (1, 2)
        server.tool(nothing)
        note.append("new")
        server.resource_updated("a://note")
        await anext(lists), await anext(notes)
        assert len(await client.list_tools()) == 1
        assert (await client.read_resource("a://note")).text == "new"


async def test_a_kept_list_is_dropped_even_if_nobody_watches():
    server = Server("a", cache_seconds=600)
    server.tool(lambda: server.remove_tool("vanish"), name="vanish")
    async with Client(server) as client:
        assert len(await client.list_tools()) == 1
        await client.call_tool("vanish")
        assert await client.list_tools() == []


@pytest.mark.parametrize("seconds", [0, 0.01])
async def test_results_expire(seconds):
    server = Server("a", cache_seconds=seconds)
    counts = counting(server)
    async with Client(server) as client:
        await client.list_tools()
        await asyncio.sleep(0.02)
        await client.list_tools()
    assert counts["tools/list"] == 2


async def test_the_cache_is_bounded_and_keeps_nothing_that_depended_on_an_answer():
    server, answers = Server("a", cache_seconds=600), iter([True, False])

    @server.resource("a://{number}")
    async def read(number: int, ctx: Context):
        return number if number >= 0 else await ctx.confirm("Show it?")

    counts = counting(server)
    async with Client(server, on_elicit=lambda request: next(answers)) as client:
        for number in [*range(MAX_ENTRIES + 1), MAX_ENTRIES, 0]:
            await client.read_resource(f"a://{number}")
        assert counts["resources/read"] == MAX_ENTRIES + 2
        assert [(await client.read_resource("a://-1")).text for _ in "12"] == ["true", "false"]


async def test_progress_renews_the_timeout(server, connect):
    @server.tool
    async def work(ctx: Context, report: bool):
        for step in range(25):
            await asyncio.sleep(0.02)
            if report:
                ctx.progress(step)

    async with connect(server, timeout=0.3) as client:
        busy, silent = await asyncio.gather(
            *(client.call_tool("work", {"report": report}) for report in (True, False)),
            return_exceptions=True,
        )
    assert not busy.is_error
    assert isinstance(silent, CallTimeout)


async def test_callbacks_may_be_async_and_one_that_fails_spoils_nothing(server, caplog):
    @server.tool
    async def work(ctx: Context):
        ctx.progress(1)
        ctx.log("a")
        return "done"

    logs = []

    async def on_log(message):
        await asyncio.sleep(0)
        logs.append(message.data)

    async with Client(server, on_log=on_log) as client:
        assert (await client.call_tool("work", on_progress=lambda step: 1 / 0)).text == "done"
    assert logs == ["a"]
    assert "ZeroDivisionError" in caplog.text


async def test_a_call_with_effects_is_never_repeated(tmp_path):
    journal = tmp_path / "journal"
    async with Client(scripted_command(journal=str(journal)), protocol=OLD) as client:
        before = (await client.call_tool("pid")).text
        with pytest.raises(ConnectionFailed, match="The roof fell in") as caught:
            await client.call_tool("crash")
        assert caught.value.sent
        after = await asyncio.gather(*(client.call_tool("pid") for _ in range(5)))
    assert len({before, *(result.text for result in after)}) == 2
    assert (methods_in(journal)["start"], methods_in(journal)["tools/call"]) == (2, 7)


async def test_a_read_is_repeated_on_a_new_connection(tmp_path, connect):
    (tmp_path / "flaky.py").write_text(
        "import os, pathlib, mcpyard\n"
        "server = mcpyard.Server('flaky')\n"
        "@server.resource('a://b')\n"
        "def read():\n"
        "    if not os.path.exists('crashed'):\n"
        "        pathlib.Path('crashed').touch()\n"
        "        os._exit(1)\n"
        "    return os.environ['WORD']\n"
    )
    async with connect("flaky.py", cwd=tmp_path, env={"WORD": "second try"}) as client:
        assert (await client.read_resource("a://b")).text == "second try"


async def test_a_watch_outlives_a_restart_of_the_server(connect, start_server):
    first = start_server(KITCHEN)
    async with connect(first.url) as client, client.watch("kitchen://note") as changes:
        await asyncio.to_thread(first.stop)
        with pytest.raises(ConnectionFailed):
            await client.call_tool("echo", {"text": "nobody there"})
        with Served.file(KITCHEN, first.port):
            gap = await asyncio.wait_for(anext(changes), 20)
            assert gap == Change("resource", "kitchen://note")
            await client.call_tool("write_note", {"text": "again"})
            assert await anext(changes) == Change("resource", "kitchen://note")
            await client.close()


async def test_what_a_server_lacks_or_garbles(caplog):
    command = scripted_command(tools=[{"name": "no schema"}])
    async with Client(command) as client:
        assert await client.list_prompts() == []
        assert len(await client.list_tools()) == 7
        assert "no schema" in caplog.text
        odd = {"content": [{"type": "hologram"}, {"type": "text", "text": "a"}], "extra": 1}
        result = await client.call_tool("reply", {"result": odd})
        assert (json.loads(result.content[0].text), result.content[1].text) == (
            {"type": "hologram"},
            "a",
        )
        params = {"name": "reply", "arguments": {"result": odd}}
        assert await client.request("tools/call", params) == odd
        with pytest.raises(MCPError, match="does not report changes to a://b"):
            await client.watch("a://b").__aenter__()


@pytest.mark.parametrize("transport", ["memory", "stdio", "http", "sse"])
async def test_clients_close_in_any_order_from_any_task(transport, start_server, caplog):
    served = start_server(KITCHEN) if transport in ("http", "sse") else None
    target = served and (served.url if transport == "http" else f"{served.origin}/sse")
    if transport == "memory":
        target = Server("a")
    before = asyncio.all_tasks()
    a, b = Client(target or scripted_command()), Client(target or scripted_command())
    await asyncio.create_task(a.__aenter__())
    await b.__aenter__()
    await asyncio.create_task(a.__aexit__(None, None, None))
    assert isinstance(await b.list_tools(), list)
    await asyncio.gather(b.close(), b.close(), a.close())
    assert asyncio.all_tasks() == before
    assert not caplog.records


async def test_closing_ends_calls_and_watches_and_the_client_can_open_again(server, connect):
    begun = asyncio.Event()

    @server.tool
    async def hang():
        begun.set()
        await asyncio.Event().wait()

    client = connect(server)
    async with client, client.watch() as changes:
        with pytest.raises(RuntimeError, match="already open"):
            await client.__aenter__()
        call = asyncio.create_task(client.call_tool("hang"))
        await begun.wait()
        await client.close()
        assert [change async for change in changes] == []
        with pytest.raises(ConnectionFailed, match="closed"):
            await call
    for use in (client.list_tools(), client.watch().__aenter__()):
        with pytest.raises(ConnectionFailed, match="async with"):
            await use
    async with client:
        assert len(await client.list_tools()) == 1


async def test_closing_while_connecting(tmp_path):
    client = Client(scripted_command(hold=str(tmp_path / "never")))
    opening = asyncio.create_task(client.__aenter__())
    await asyncio.sleep(0)
    await client.close()
    with pytest.raises(ConnectionFailed, match="closed while it was connecting"):
        await opening


async def test_a_command_as_one_string_keeps_its_quotes(tmp_path):
    script = tmp_path / "my server.py"
    script.write_text(
        "import sys, mcpyard\n"
        "server = mcpyard.Server('a', instructions=sys.argv[-1])\n"
        "server.run()\n"
    )
    async with Client(shlex.join([str(script), 'say "hi"'])) as client:
        assert client.instructions == 'say "hi"'


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("", {}, "Name a server"),
        ("ftp://localhost", {}, "http:// or https://"),
        ("localhost:1/mcp", {"headers": {"A": "b"}}, "are for a URL"),
        ("http://localhost:1", {"env": {"A": "b"}}, "are for a command"),
        ("a", {"protocol": "1.0"}, f"must be one of .*{NEW}"),
        ("a", {"log_level": "INFO"}, "must be one of debug"),
        ({"mcpServers": {}}, {}, "use ClientGroup"),
    ],
)
def test_mistakes_are_named(target, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Client(target, **options)


async def test_a_group_goes_on_without_the_servers_that_fail(tmp_path, start_server, caplog):
    config = write_config(
        tmp_path,
        {
            "web": {"url": start_server(KITCHEN).url, "roots": [str(tmp_path)]},
            "old": scripted({"callTimeout": 0.5, "includeTools": ["pid"]}),
            "dead": scripted(die="No licence."),
            "unset": entry(["${NO_SUCH_VARIABLE}"]),
            "off": scripted({"disabled": True}),
        },
    )
    async with ClientGroup(config, on_sample=lambda request: "Hm.") as group:
        assert list(group) == ["web", "old"]
        assert [client.protocol for client in group.values()] == [NEW, OLD]
        assert (await group["web"].call_tool("muse")).text == "Hm."
        assert (await group["web"].call_tool("where")).text == tmp_path.as_uri()
        with pytest.raises(CallTimeout):
            await group["old"].call_tool("hang")
        assert group.failures.keys() == {"dead", "unset"}
        with pytest.raises(KeyError, match="No licence"):
            group["dead"]
        old = group["old"]
    with pytest.raises(ConnectionFailed):
        await old.list_tools()
    assert "only the hub hides" in caplog.text
    (tmp_path / "mcp.toml").touch()
    for file in (config, tmp_path / "mcp.toml"):
        with pytest.raises(TypeError, match="use ClientGroup"):
            Client(file)
    with pytest.raises(TypeError, match="Set protocol in each server's entry"):
        ClientGroup(config, protocol=OLD)
    with pytest.raises(ConfigError, match=r"missing\.json"):
        ClientGroup(tmp_path / "missing.json")
