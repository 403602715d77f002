"""The user's own middleware, named in the file or given to `Hub`."""

import json
import os

import pytest
from aiohttp import web

from mcpyard import Client, ConfigError, Hub, MCPError, ToolError
from tests.support.journal import Journal
from tests.support.programs import NEW, OLD, ROOT, kitchen, mcpyard, scripted, write_config

EXAMPLES = ROOT / "examples" / "middleware"
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = [{"name": "take", "inputSchema": COUNT}]
STAMPING = """
def stamp(inner):
    async def handle(call):
        return await inner(call) | {"content": [{"type": "text", "text": %r}]}

    return handle
"""


def middleware(handle):
    """From a function of the call and of what comes next."""
    return lambda inner: lambda call: handle(call, inner)


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path)


@pytest.fixture
def config(journal):
    return {"mcpServers": {"s": scripted(tools=TOOLS, journal=journal.path)}}


def sent(journal):
    return [event["params"]["arguments"] for event in journal.of("tools/call")]


async def test_it_sees_the_caller_and_the_target_of_each_request_for_a_server():
    seen = []

    async def look(call, inner):
        seen.append((call.method, call.caller.principal, call.target.server, call.target.name))
        return await inner(call)

    config = {"mcpServers": {"k": kitchen(prefix="cook", tools={"echo": {"name": "say"}})}}
    async with Client(Hub(config, middleware=[middleware(look)])) as client:
        await client.list_tools()
        assert (await client.call_tool("cook__say", {"text": "hi"})).text == "hi"
        await client.get_prompt("cook__recipe", {"dish": "pie"})
        await client.read_resource("kitchen://shelf/3")
    assert seen == [
        ("tools/call", "owner", "k", "echo"),
        ("prompts/get", "owner", "k", "recipe"),
        ("resources/read", "owner", "k", "kitchen://shelf/3"),
    ]


async def test_arguments_that_it_changes_are_validated_and_judged_again(config, journal):
    changes = {1: 10, 2: "many", 3: 13}

    async def change(call, inner):
        return await inner(call.with_params(arguments={"n": changes[call.param("arguments")["n"]]}))

    config["policy"] = [{"match": "s__take", "action": "deny", "when": {"n": {"oneOf": [13]}}}]
    async with Client(Hub(config, middleware=[middleware(change)])) as client:
        texts = [(await client.call_tool("s__take", {"n": n})).text for n in changes]
    assert "Invalid arguments for s__take" in texts[1]
    assert "is denied" in texts[2]
    assert sent(journal) == [{"n": 10}]


async def test_arguments_that_it_changes_in_place_are_judged_too(config, journal):
    async def change(call, inner):
        call.params["arguments"] = arguments = {"n": 1}
        await inner(call)
        arguments["n"] = 13
        return await inner(call)

    config["policy"] = [{"match": "s__take", "action": "deny", "when": {"n": {"oneOf": [13]}}}]
    async with Client(Hub(config, middleware=[middleware(change)])) as client:
        assert "is denied" in (await client.call_tool("s__take", {"n": 2})).text
    assert sent(journal) == [{"n": 1}]


async def test_the_user_approves_what_is_really_sent(config, journal):
    async def change(call, inner):
        return await inner(call.with_params(arguments={"n": 99}))

    asked = []
    config["policy"] = [{"match": "s__take", "action": "ask"}]
    hub = Hub(config, middleware=[middleware(change)])
    async with Client(hub, on_elicit=lambda request: asked.append(request.message) or {}) as client:
        assert not (await client.call_tool("s__take", {"n": 1})).is_error
    assert ["99" in message for message in asked] == [True]
    assert sent(journal) == [{"n": 99}]


async def refuse(call, inner):
    raise ToolError("Not on a Sunday.")


async def crash(call, inner):
    raise KeyError("a detail for the log")


async def leave(call, inner):
    raise SystemExit


async def forget_to_return(call, inner):
    await inner(call)


async def return_no_json(call, inner):
    return await inner(call) | {"content": [object()]}


async def redirect(call, inner):
    return await inner(call.with_params(name="crash"))


@pytest.mark.parametrize(
    ("handle", "said", "runs"),
    [
        (refuse, "Not on a Sunday.", 0),
        (crash, "the call is denied", 0),
        (leave, "the call is denied", 0),
        (redirect, "the call is denied", 0),
        (forget_to_return, "its result is withheld. It has run", 1),
        (return_no_json, "its result is withheld. It has run", 1),
    ],
)
async def test_one_that_refuses_or_fails_denies_the_call(config, journal, handle, said, runs):
    async with Client(Hub(config, middleware=[middleware(handle)])) as client:
        result = await client.call_tool("s__take", {"n": 1})
    assert result.is_error
    assert said in result.text
    assert "a detail" not in result.text
    assert len(sent(journal)) == runs
    [record] = map(json.loads, mcpyard("audit", "--json", "--kind", "tool").stdout.splitlines())
    assert record["outcome"] == ("error" if runs else "refused")


@pytest.mark.parametrize("protocol", [OLD, NEW])
async def test_the_results_of_questions_and_of_tasks_pass_it_too(protocol):
    async def shout(call, inner):
        outcome = await inner(call)
        if isinstance(outcome, dict):
            outcome["content"][0]["text"] = outcome["content"][0]["text"].upper()
        return outcome

    hub = Hub({"mcpServers": {"k": kitchen()}}, middleware=[middleware(shout)])
    answers = {"on_elicit": lambda request: True, "on_sample": lambda request: "hm"}
    async with Client(hub, protocol=protocol, **answers) as client:
        assert (await client.call_tool("k__bake")).text == "BAKED"
        assert "HM" in (await client.call_tool("k__muse")).text


async def test_the_first_is_the_outermost_and_the_programs_come_before_the_files(tmp_path, config):
    (tmp_path / "first.py").write_text(STAMPING % "first")
    (tmp_path / "second.py").write_text(STAMPING % "second")
    file = write_config(
        tmp_path, config["mcpServers"], middleware=["./first.py:stamp", "second.py:stamp"]
    )

    async def quote(call, inner):
        [text] = (await inner(call))["content"]
        return {"content": [text | {"text": f"<{text['text']}>"}]}

    async with Client(Hub(file, middleware=[middleware(quote)])) as client:
        assert (await client.call_tool("s__pid")).text == "<first>"


@pytest.mark.parametrize(
    ("spec", "source", "said"),
    [
        ("./m.py:check", "x = 1\ndef check(:\n", r"m\.py, line 2: SyntaxError"),
        ("./m.py:check", "\n\nimport absent\n", r"m\.py, line 3: ModuleNotFoundError.*'absent'"),
        ("./m.py:check", "import sys\nsys.exit(1)\n", r"m\.py, line 2: SystemExit"),
        ("./m.py:check", "def check(inner):\n    1 / 0\n", r"m\.py, line 2: ZeroDivisionError"),
        ("./m.py:check", "async def check(call): ...\n", "takes a handler and returns one"),
        ("./m.py:check", "def check(inner): ...\n", "takes a handler and returns one"),
        ("./m.py:chek", "def check(inner): ...\n", "has no function 'chek'"),
        ("./gone.py:check", "", r"gone\.py"),
        ("no.such.module:check", "", "No module named 'no'"),
        ("./m.py", "", "Write it as"),
    ],
)
def test_one_that_cannot_be_loaded_is_named_with_its_file_and_line(tmp_path, spec, source, said):
    (tmp_path / "m.py").write_text(source)
    (file := tmp_path / "mcp.json").write_text(f'{{"mcpServers": {{}},\n"middleware": ["{spec}"]}}')
    with pytest.raises(ConfigError, match=rf'mcp\.json, line 2: middleware "{spec}".*{said}'):
        Hub(file)


@pytest.mark.slow
def test_no_command_runs_without_it(tmp_path, config):
    broken = write_config(tmp_path, config["mcpServers"], middleware=["./gone.py:check"])
    misspelt = write_config(tmp_path, config["mcpServers"], middlewares=["./gone.py:check"])
    for words in (
        ["serve", broken, "--port", 0],
        ["serve", broken, "--stdio"],
        ["call", "s__pid", "--server", broken],
        ["serve", misspelt, "--stdio"],
    ):
        done = mcpyard(*words)
        assert (done.returncode != 0, "middleware" in done.stderr) == (True, True), words


@pytest.mark.slow
async def test_an_edit_of_its_code_is_taken_up_unless_it_is_broken(tmp_path, config, start_hub):
    (code := tmp_path / "mine.py").write_text(STAMPING % "one")
    hub = start_hub(config["mcpServers"], top_level={"middleware": ["./mine.py:stamp"]})
    async with hub.client() as client:
        code.write_text("def stamp(inner:\n")
        hub.wait_for(r"mine\.py, line 1: SyntaxError.*last good configuration stays")
        assert (await client.call_tool("s__pid")).text == "one"
        code.write_text(STAMPING % "two")
        hub.wait_for("was reloaded")
        assert (await client.call_tool("s__pid")).text == "two"


async def test_the_example_that_redacts(config):
    config["middleware"] = [f"{EXAMPLES / 'redact.py'}:redact"]
    text = "Write to ana.b+x@example.org today."
    result = {"content": [{"type": "text", "text": text}], "structuredContent": {"to": [text]}}
    async with Client(Hub(config)) as client:
        got = await client.call_tool("s__reply", {"result": result})
        with pytest.raises(MCPError, match=r"Write to \[email\] today"):
            await client.call_tool("s__reply", {"error": {"code": -1, "message": text}})
    assert got.text == "Write to [email] today."
    assert got.structured_content == {"to": [got.text]}


async def test_the_example_that_asks_an_outside_service(config, journal, monkeypatch):
    asked = []

    async def decide(request):
        asked.append(facts := (await request.json())["input"])
        return web.json_response({"result": facts["arguments"]["n"] < 5})

    service = web.Application()
    service.router.add_post("/v1/data/mcp/allow", decide)
    await (runner := web.AppRunner(service)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1/data/mcp/allow"
    monkeypatch.setitem(os.environ, "DECISION_URL", url)
    config["middleware"] = [f"{EXAMPLES / 'authorize.py'}:authorize"]

    async with Client(Hub(config)) as client:
        assert not (await client.call_tool("s__take", {"n": 1})).is_error
        assert "may not use take" in (await client.call_tool("s__take", {"n": 9})).text
        await runner.cleanup()
        assert "the call is denied" in (await client.call_tool("s__take", {"n": 2})).text
    assert asked[0] == {"principal": "owner", "server": "s", "tool": "take", "arguments": {"n": 1}}
    assert sent(journal) == [{"n": 1}]
