"""Saving a trace, serving it, and checking a server against it."""

import asyncio
import json
import os
import stat

import pytest

from mcpyard import Client, MCPError
from mcpyard.monitor.replay import Comparer, ReplayServer, read_trace
from tests.monitor.conftest import SECRET
from tests.monitor.watching import get, opened
from tests.support.programs import MCPYARD, NEW, OLD, REVISIONS, ROOT, Hub, Served, entry, mcpyard
from tests.support.wire import Pipe, request, text_of, tool

SHOP = ROOT / "tests" / "monitor" / "shop.py"
PIE = {"dish": "pie", "extras": ["salt"]}
VARYING = ["--ignore", "at", "--ignore-text", r"\d{19}"]
LEGS = [(client, server) for client in (OLD, NEW) for server in ("old", "new", None)]


@pytest.fixture(scope="module")
def traces(hub, tmp_path_factory):
    """By the client's revision, and the server whose leg it is; None for the client's own."""

    async def use(protocol, prefix):
        answers = [PIE, None]
        async with hub.client(
            protocol=protocol,
            name=f"recorded-{protocol}",
            on_elicit=lambda question: answers.pop(0),
            on_sample=lambda question: "Warm.",
            on_log=lambda message: None,
        ) as client:
            for name, arguments in [
                ("add", {"a": 2}),
                ("order", {}),
                ("order", {}),
                ("muse", {}),
                ("work", {}),
                ("fail", {}),
                ("echo", {"text": f"say {SECRET}"}),
                ("wait_for", {"event": protocol, "times": 0}),
                ("wait_for", {"event": protocol, "times": 0, "announce": protocol}),
                ("wait_for", {"event": protocol, "times": 0}),
            ]:
                await client.call_tool(prefix + name, arguments, on_progress=lambda _: None)
            await client.get_prompt(f"{prefix}recipe", {"dish": "pie"})
            with pytest.raises(MCPError):
                await client.call_tool(f"{prefix}fail", {"code": -5})

    folder, paths = tmp_path_factory.mktemp("traces"), {}
    for protocol in (OLD, NEW):
        for prefix in ("old__", "new__"):
            asyncio.run(use(protocol, prefix))
    for protocol, server in LEGS:
        path = paths[protocol, server] = folder / f"{protocol}-{server}.jsonl"
        query = {"client": f"recorded-{protocol}", "server": server or ""}
        with opened(hub, "/api/traffic/recording", **query) as response:
            path.write_bytes(response.read())
    return paths


def stand_in(path, **options):
    return Client(ReplayServer(read_trace(path), Comparer()), **options)


@pytest.mark.parametrize("protocol", [OLD, NEW])
@pytest.mark.parametrize("leg", LEGS, ids=str)
async def test_a_trace_of_any_leg_stands_in_for_either_era(traces, leg, protocol):
    assert b'"type":"note"' not in traces[leg].read_bytes()
    prefix, progress, logs, answers = "" if leg[1] else "old__", [], [], [None, PIE]
    async with stand_in(
        traces[leg],
        protocol=protocol,
        on_elicit=lambda question: answers.pop(0),
        on_sample=lambda question: "Something else.",
        on_log=logs.append,
    ) as client:

        async def call(name, **arguments):
            return await client.call_tool(prefix + name, arguments, on_progress=progress.append)

        assert f"{prefix}grow" in [tool.name for tool in await client.list_tools()]
        assert (await call("add", a=2)).structured_content == {"total": 3}
        assert (await call("work")).text == "done"
        assert [step.progress for step in progress] == [1, 2]
        assert [message.data for message in logs] == ["loud"]
        assert (await call("order")).text == "decline"
        assert (await call("order")).text == "pie with ['salt']"
        assert (await call("muse")).text == "Warm."
        assert (await call("fail")).is_error
        assert (await call("echo", text="say anything")).text == "say ***"
        counts = [(await call("wait_for", event=leg[0], times=0)).text for _ in range(3)]
        assert counts == ["0", "1", "1"]
        prompt = await client.get_prompt(f"{prefix}recipe", {"dish": "pie"})
        assert prompt.messages[0].content.text == "How do I make pie?"
        with pytest.raises(MCPError) as failure:
            await call("fail", code=-5)
        assert (failure.value.code, failure.value.data) == (-5, {"why": "asked to"})


async def test_what_was_not_recorded_is_refused_with_what_was(traces):
    soup = {"dish": "soup", "extras": []}
    async with stand_in(traces[NEW, "new"], on_elicit=lambda question: soup) as client:
        other = await client.call_tool("add", {"a": 5})
        assert other.is_error
        assert 'It has: {"a":2}' in other.text
        assert "no such answer" in (await client.call_tool("order")).text
        assert "no call of media" in (await client.call_tool("media")).text
        with pytest.raises(MCPError, match="no such read"):
            await client.read_resource("kitchen://note")


@pytest.mark.parametrize("server", ["new", ""])
async def test_a_task_is_saved_as_a_plain_call(hub, tmp_path, server):
    async with hub.client(protocol=OLD, name="baker", on_elicit=lambda question: True) as client:
        assert (await client.call_tool("new__bake")).text == "baked"
    with opened(hub, "/api/traffic/recording", client="baker", server=server) as response:
        (tmp_path / "trace").write_bytes(response.read())
    async with stand_in(tmp_path / "trace", on_elicit=lambda question: True) as client:
        assert (await client.call_tool("bake" if server else "new__bake")).text == "baked"


def test_it_is_served_on_stdio_in_the_oldest_revision(traces):
    with Pipe([*MCPYARD, "replay", "serve", traces[NEW, "new"]]) as pipe:
        assert pipe.handshake(REVISIONS[0])["result"]["instructions"] == "Mind the stove."
        assert text_of(pipe.ask(request("tools/call", tool("add", a=2)))) == '{"total":3}'


async def test_it_is_served_on_a_port(traces):
    argv = [*MCPYARD, "replay", "serve", traces[OLD, "old"], "--port", 0, "--ignore", "arguments.a"]
    with Served(argv) as served:
        async with Client(served.url) as client:
            assert (await client.call_tool("add", {"a": 99})).structured_content == {"total": 3}


def test_a_trace_of_the_hub_is_checked_against_the_hub(hub, traces):
    allowed = [
        word for name in ("add", "order", "muse", "fail") for word in ("--allow", f"*{name}")
    ]
    done = mcpyard(
        "replay", "check", traces[OLD, None], "--json", *allowed, env=os.environ | hub.env
    )
    report = json.loads(done.stdout)
    assert (done.returncode, report["different"], report["skipped"]) == (0, 0, 10), done.stdout
    assert get(hub, "/api/traffic", client="mcpyard", name="*order")["exchanges"]


async def test_what_holds_only_in_a_bundle_is_saved_and_checked_with_that_bundle(hub, tmp_path):
    async with hub.client("/mcp/sought", name="seeker") as client:
        await client.call_tool("call_tool", {"name": "old__add", "arguments": {"a": 1}})
        with pytest.raises(MCPError, match="Unknown tool"):
            await client.call_tool("new__echo", {"text": "outside"})
    env, save = os.environ | hub.env, ["trace", "--client", "seeker", "--save", tmp_path / "t"]
    assert mcpyard(*save, env=env).stderr.count("Save it with --bundle sought") == 2
    assert "2 calls" in mcpyard(*save, "--bundle", "sought", env=env).stderr
    done = mcpyard("replay", "check", tmp_path / "t", "--allow", "*", env=env)
    assert (done.returncode, "same      tools/call call_tool" in done.stdout) == (0, True)


@pytest.fixture(scope="module")
def shop_trace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    env = {"MCPYARD_HOME": str(folder / "home"), "MCPYARD_TOKEN": "token-for-the-tests"}
    shop = entry([*MCPYARD, "run", SHOP], env={"SHOP_LEDGER": str(folder / "ledger")})

    async def use(hub):
        async with hub.client(on_elicit=lambda question: {"wrapped": True}) as client:
            await client.call_tool("shop__price", {"item": "tea"})
            await client.call_tool("shop__clock")
            await client.call_tool("shop__account", {"user": "ana"})
            await client.call_tool("shop__account", {"user": "bo", "password": "hunter2"})
            await client.call_tool("shop__buy", {"item": "tea"})

    with Hub(folder, {"shop": shop}, env=env) as hub:
        asyncio.run(use(hub))
        saved = mcpyard("trace", "--server", "shop", "--save", folder / "t", env=os.environ | env)
    assert "5 calls" in saved.stderr
    return folder / "t"


def check(trace, ledger, *flags, **env):
    env = os.environ | {"SHOP_LEDGER": str(ledger)} | env
    return mcpyard("replay", "check", trace, "--server", SHOP, *flags, env=env)


def test_a_saved_trace_is_private_and_holds_no_secret(shop_trace):
    assert stat.S_IMODE(shop_trace.stat().st_mode) == 0o600
    assert "hunter2" not in shop_trace.read_text()
    [account] = [t for t in read_trace(shop_trace).server.lists["tools"] if t["name"] == "account"]
    assert account["inputSchema"]["properties"]["password"]["type"] == "string"


def test_an_unchanged_server_passes_and_suffers_no_effects(shop_trace, tmp_path):
    done = check(shop_trace, tmp_path / "ledger", *VARYING)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "4 same, 0 different, 2 skipped")
    assert "--allow buy" in done.stdout
    assert "it sends a secret" in done.stdout
    assert not (tmp_path / "ledger").exists()


def test_fields_that_vary_differ_unless_ignored(shop_trace, tmp_path):
    done = check(shop_trace, tmp_path / "ledger", "--allow", "buy", "--json")
    paths = [
        d["path"] for f in json.loads(done.stdout)["findings"] for d in f.get("differences", [])
    ]
    assert done.returncode == 1
    assert {"price.content.0.text.at", "price.structuredContent.at", "clock.content.0.text"} <= {
        *paths
    }
    assert not [path for path in paths if not path.startswith(("price.", "clock."))]
    assert (tmp_path / "ledger").read_text() == "tea\n"


def test_a_changed_server_fails_and_a_changed_question_gets_no_yes(shop_trace, tmp_path):
    done = check(shop_trace, tmp_path / "ledger", *VARYING, "--allow", "*", SHOP_CHANGED="1")
    assert done.returncode == 1
    assert "  price.structuredContent.cents\n    - 200\n    + 250\n" in done.stdout
    assert "  tools.sundial\n    - (absent)\n" in done.stdout
    assert '    + "Buy two tea?"' in done.stdout
    assert not (tmp_path / "ledger").exists()


def test_a_recorded_answer_is_given_as_it_was_without_defaults(shop_trace, tmp_path):
    start, *_, buying = shop_trace.read_text().splitlines()
    assert '"card":"none",' in buying
    (tmp_path / "t").write_text(start + "\n" + buying.replace('"card":"none",', ""))
    done = check(tmp_path / "t", tmp_path / "ledger", "--allow", "buy", MCPYARD_TRACE="1")
    assert (done.returncode, '"content":{"wrapped":true}' in done.stderr) == (0, True)


def test_a_check_that_compares_no_call_does_not_pass(shop_trace, tmp_path):
    lines = shop_trace.read_text().splitlines()
    (tmp_path / "buying").write_text(f"{lines[0]}\n{lines[-1]}")
    done = check(tmp_path / "buying", tmp_path / "ledger")
    assert (done.returncode, "Every call was skipped" in done.stderr) == (2, True)


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8-sig", "\r"), ("utf-16", "\r\n\r\n")])
def test_a_trace_that_an_editor_saved_again_reads_the_same(shop_trace, tmp_path, encoding, ending):
    text = shop_trace.read_text().replace("\n", ending)
    (tmp_path / "again").write_bytes(text.encode(encoding))
    assert read_trace(tmp_path / "again") == read_trace(shop_trace)


START = '{"type":"mcpyard-trace","version":1}\n'


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "does not begin as a trace"),
        ('{"id":1,"verdict":"ok"}', "mcpyard trace --save"),
        ('{"type":"mcpyard-trace","version":2,"new":1}', "Upgrade mcpyard"),
        (START + '\n{"type":"call","method":"x","resu', "line 3: This cannot be read as JSON"),
        (START + '{"type":"call","method":"x"}', "line 2: a call has either"),
        (START + '{"type":"call","method":"x","reslt":{}}', "line 2: reslt"),
        ('{"type":"mcpyard-trace","version":"1"}', "line 1: version: Expected `int`"),
        (START + START, "line 2: a second trace"),
    ],
)
def test_a_faulty_trace_is_refused_with_its_line(tmp_path, text, complaint):
    (tmp_path / "faulty").write_text(text)
    with pytest.raises(MCPError, match=complaint):
        read_trace(tmp_path / "faulty")
