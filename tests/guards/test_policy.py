"""Ordered rules, their conditions, rate limits, and turning questions off."""

import json
import re
import sys

import pytest

from mcpyard import Client, MCPError
from mcpyard.config.load import read_config
from mcpyard.types import ElicitResult
from mcpyard.wire.errors import ConfigError
from tests.support.programs import NEW, OLD, entry, kitchen, scripted, write_config
from tests.support.tokens import bearer, new_token
from tests.support.wire import Http, failure_of, stateless, text_of, tool

NAMES = ["sql", "write", "pay", "deploy", "drop"]
TOOLS = [{"name": name, "inputSchema": {"type": "object"}} for name in [*NAMES, "raw"]]
TYPED = {"name": "typed", "inputSchema": {"properties": {"n": {"type": "integer"}}}}
POLICY = [
    {"match": "s__*", "action": "allow", "principals": ["ops-*"]},
    {"match": "s__sql", "action": "allow", "when": {"q": {"matches": r"(?i)^\s*select\b[^;]*$"}}},
    {"match": "s__sql", "action": "deny", "reason": "Only SELECT is allowed."},
    {"match": "s__write", "action": "deny", "when": {"path": {"under": "/srv/data/keys"}}},
    {"match": "s__write", "action": "deny", "when": {"path": {"under": "/srv/data/clés"}}},
    {"match": "s__write", "action": "allow", "when": {"path": {"under": "/srv/data"}}},
    {"match": "s__write", "action": "deny"},
    {"match": "s__pay", "action": "allow", "when": {"sum": {"atLeast": -1, "atMost": 99.9}}},
    {"match": "s__pay", "action": "deny"},
    {
        "match": "s__deploy",
        "action": "deny",
        "when": {"to.stage": {"oneOf": ["live"]}, "force": {"oneOf": [True]}},
    },
    {"match": "s__drop", "action": "deny"},
    {"match": "*__typed", "action": "deny", "when": {"n": {"atLeast": 5}}},
    {"match": "loose__raw", "action": "deny", "when": {"a": {"oneOf": ["bad"]}}},
    {"match": "s__nothing*", "action": "ask"},
    {"match": "s__mirror", "action": "allow", "when": {"edits.line": {"atMost": 9}}},
    {"match": "s__mirror", "action": "deny"},
    {"match": "f__write", "action": "deny", "when": {"paht": {"under": "/etc"}}},
    {"match": "f__*", "action": "allow", "when": {"path": {"under": "/srv/out"}}},
    {"match": "f__*", "action": "deny"},
]
FILES = {
    "initialize": {"capabilities": {"tools": {}, "resources": {}, "prompts": {}}},
    "tools": [
        {"name": "write", "inputSchema": {"type": "object", "properties": {"path": {}}}},
        {"name": "move", "inputSchema": {"type": "object", "properties": {"to": {}}}},
    ],
    "results": {
        "prompts/list": {"prompts": [{"name": "show", "arguments": [{"name": "file"}]}]},
        "prompts/get": {"messages": []},
        "resources/list": {"resources": [{"uri": "file:///keys", "name": "keys"}]},
        "resources/read": {"contents": []},
    },
}
ASKING = """
import json, sys

ASKED = {"inputRequests": {"q": {"method": "sampling/createMessage", "params": {}}}}
RESULTS = {
    "server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": {"prompts": {}}},
    "tools/list": {"tools": [{"name": "t", "inputSchema": {"type": "object"}}]},
    "prompts/list": {"prompts": [{"name": "p"}]},
    "completion/complete": {"resultType": "input_required", **ASKED},
    "tools/call": {"resultType": "task", "taskId": "1", "status": "input_required", **ASKED},
}
for message in map(json.loads, sys.stdin):
    if "id" in message:
        result = RESULTS.get(message["method"], {})
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
"""


@pytest.fixture(scope="module")
def hub(shared_hub):
    servers = {
        "s": scripted({"shared": True, "tools": {"drop": {"name": "tidy"}}}, tools=[*TOOLS, TYPED]),
        "loose": scripted({"shared": True, "validate": False}, tools=TOOLS),
        "f": scripted({"shared": True}, **FILES),
        "asking": entry([sys.executable, "-c", ASKING], shared=True, sampling=False),
        "new": kitchen(shared=True, sampling=False),
        "old": kitchen(shared=True, protocol=OLD, elicitation=False),
    }
    limits = {"slow-*": {"calls": 3, "seconds": 3600}}
    return shared_hub(servers, policy=POLICY, rateLimits=limits)


@pytest.fixture
def http(hub):
    with Http(hub.url) as http:
        yield http


@pytest.mark.parametrize(
    ("name", "arguments", "is_allowed"),
    [
        ("sql", {"q": " Select 1"}, True),
        ("sql", {"q": "select 1;\ndrop table t"}, False),
        ("sql", {"q": "drop table t\nselect"}, False),
        ("sql", {}, False),
        ("sql", {"q": 1}, False),
        ("sql", {"q": ["select 1", "select 2"]}, True),
        ("sql", {"q": ["select 1", "drop"]}, False),
        ("sql", {"q": []}, False),
        ("sql", {"q": "select 1", "Q": "drop"}, False),
        ("write", {"path": "/srv/data//a/./b"}, True),
        ("write", {"path": "/srv/data"}, True),
        ("write", {"path": "/srv/database"}, False),
        ("write", {"path": "/srv/data/../x"}, False),
        ("write", {"path": "/srv/data/a\\..\\..\\x"}, False),
        ("write", {"path": "/srv/data/%2e%2e/x"}, False),
        ("write", {"path": "/srv/data/./keys/k"}, False),
        ("write", {"path": "/srv/data/KEYS/k"}, False),
        ("write", {"path": "srv/data/a"}, False),
        ("write", {"path": "/srv/data\\a"}, False),
        ("write", {"path": "/srv/data/\N{KELVIN SIGN}eys/k"}, False),
        ("write", {"path": "/srv/data/cle\N{COMBINING ACUTE ACCENT}s/k"}, False),
        ("write", {"path": ["/srv/data/a", None]}, False),
        ("mirror", {"edits": [{"line": 1}, {"line": 2}]}, True),
        ("mirror", {"edits": [{"line": 1}, {}]}, False),
        ("mirror", {"edits.line": 1}, True),
        ("mirror", {"edits.line": 1, "edits": {"line": 10}}, False),
        ("deploy", {"to.stage": "test", "to": {"stage": "live"}, "force": True}, False),
        ("pay", {"sum": 99.9}, True),
        ("pay", {"sum": -1}, True),
        ("pay", {"sum": 100}, False),
        ("pay", {"sum": "5"}, False),
        ("pay", {"sum": True}, False),
        ("deploy", {"to": {"stage": "live"}}, True),
        ("deploy", {"to": {"stage": "test"}, "force": True}, True),
        ("deploy", {"to": {"stage": "live"}, "force": False}, True),
        ("deploy", {"to": {"stage": "live"}, "force": True}, False),
        ("deploy", {"to": [{"stage": "test"}, {"stage": "live"}], "force": True}, False),
        ("deploy", {"to": '{"stage": "live"}', "force": True}, False),
        ("deploy", {"to": {"stage": "live"}, "force": "yes"}, False),
        ("deploy", {"to": {"Stage": "live"}, "force": 1}, False),
        ("typed", {"n": "4"}, True),
        ("typed", {"n": "5"}, False),
        ("tidy", {}, False),
    ],
)
def test_the_first_rule_that_fits_decides(http, name, arguments, is_allowed):
    reply = http.ask(stateless("tools/call", {"name": f"s__{name}", "arguments": arguments}))
    assert ("denied" not in text_of(reply)) == is_allowed, reply
    assert reply["result"].get("isError", False) != is_allowed


@pytest.mark.parametrize(
    ("method", "params", "is_allowed"),
    [
        ("tools/call", {"name": "f__write"}, True),
        ("tools/call", {"name": "f__move"}, False),
        ("tools/call", {"name": "f__pid"}, False),
        ("prompts/get", {"name": "f__show"}, False),
        ("resources/read", {"uri": "file:///keys"}, False),
    ],
)
def test_an_argument_that_the_server_would_ignore_allows_nothing(http, method, params, is_allowed):
    reply = http.ask(stateless(method, params | {"arguments": {"path": "/srv/out/a"}}))
    assert ("is denied" not in json.dumps(reply)) == is_allowed, reply


def test_a_denial_names_the_rule_and_its_reason(http):
    assert text_of(http.ask(stateless("tools/call", tool("s__sql", q="drop")))) == (
        "s__sql is denied by rule 3 of the hub's policy. Only SELECT is allowed."
    )


async def test_a_tool_is_listed_for_those_who_could_use_it(hub):
    async with hub.client() as owner:
        names = {definition.name for definition in await owner.list_tools()}
    assert {"s__sql", "s__deploy"} <= names
    assert "s__tidy" not in names
    async with Client(hub.url, headers=bearer(new_token(hub, "ops-1"))) as operator:
        assert "s__tidy" in {definition.name for definition in await operator.list_tools()}
        assert json.loads((await operator.call_tool("s__tidy")).text)["name"] == "drop"


def test_a_key_that_comes_twice_is_forwarded_as_it_was_judged(http):
    def ask(arguments):
        message = stateless("tools/call", {"name": "loose__raw", "arguments": "HERE"})
        body = json.dumps(message).replace('"HERE"', arguments).encode()
        headers = {"MCP-Protocol-Version": NEW, "Mcp-Method": "tools/call"}
        return text_of(http.ask(body, headers | {"Mcp-Name": "loose__raw"}))

    assert "denied" in ask('{"a": "good", "a": "bad"}')
    forwarded = ask('{"a": "bad", "a": "good", "n": 0.10000000000000000001}')
    assert '{"a":"good","n":0.10000000000000000001}' in forwarded


def test_a_rule_that_matches_nothing_is_reported(hub, http):
    http.ask(stateless("tools/list"))
    hub.wait_for(r"policy: the pattern 's__nothing\*' is without effect")
    hub.wait_for(r"policy: rule \d+ is likely without effect: .* the argument 'paht'")
    assert hub.output.count("likely without effect") == 1


async def test_each_principal_has_its_own_rate_and_answers_are_not_counted(hub):
    async def agree(request):
        return ElicitResult("accept", {"dish": "pie", "extras": []})

    for name in ("slow-1", "slow-2"):
        headers = bearer(new_token(hub, name))
        async with Client(hub.url, headers=headers, on_elicit=agree) as client:
            await client.list_tools()
            assert (await client.call_tool("new__order")).text == "pie with []"
            await client.read_resource("kitchen://note")
            await client.call_tool("s__pid")
            limit = rf"{name} is limited to 3 calls in 3600 s. Try again in 1[12]\d\d s."
            assert re.match(limit, await failure_of(client.call_tool("s__pid")))
            with pytest.raises(MCPError, match=limit):
                await client.get_prompt("new__recipe", {"dish": "pie"})


@pytest.mark.parametrize("revision", [OLD, NEW])
async def test_a_kind_of_question_can_be_turned_off_for_one_server(hub, revision):
    asked = []

    async def elicit(request):
        asked.append("elicitation")
        return ElicitResult("decline")

    async def sample(request):
        asked.append("sampling")
        return "A thought."

    async with hub.client(protocol=revision, on_elicit=elicit, on_sample=sample) as client:
        for name in ("new__muse", "old__order"):
            assert await failure_of(client.call_tool(name))
        assert asked == []
        assert (await client.call_tool("new__order")).text == "decline"
        assert (await client.call_tool("old__muse")).text == "A thought."


@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("tools/call", tool("asking__t")),
        ("completion/complete", {"ref": {"type": "ref/prompt", "name": "asking__p"}}),
    ],
)
def test_nor_does_such_a_question_come_with_a_task_or_a_completion(http, method, params):
    able = {"sampling": {}, "extensions": {"io.modelcontextprotocol/tasks": {}}}
    reply = http.ask(stateless(method, params, capabilities=able))
    assert '"sampling": false' in reply["error"]["message"]


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        ({"policy": [{"match": "*"}]}, r'"policy\[0\]": it needs "action"'),
        ({"policy": [{"match": "*", "action": "block"}]}, '"allow" or "ask" or "deny"'),
        ({"policy": [{"match": "*", "action": "deny", "principal": "a"}]}, '"principals"\\?'),
        ({"policy": [{"match": "*", "action": "deny", "admin": True}]}, "only with"),
        ({"policy": [{"match": "*", "action": "deny", "principals": []}]}, "is empty"),
        ({"policy": [{"match": "*", "action": "ask", "when": {"a": {}}}]}, "when.a.*needs"),
        ({"policy": [{"match": "*", "action": "ask", "when": {"a": {"matches": "("}}}]}, "regular"),
        ({"policy": [{"match": "*", "action": "ask", "when": {"a": {"under": "~"}}}]}, "in place"),
        ({"policy": [{"match": "*", "action": "allow", "when": {"a": None}}]}, "when.a"),
        ({"policy": {"match": "*"}}, "must be a list"),
        ({"policies": []}, 'Did you mean "policy"'),
        ({"policy": [], "Policy": []}, "given twice"),
        ({"rateLimits": {"*": {"calls": 0}}}, "at least 1"),
    ],
)
def test_a_guard_that_cannot_be_read_stops_the_hub(tmp_path, settings, fault):
    with pytest.raises(ConfigError, match=fault):
        read_config(write_config(tmp_path, {}, **settings))
