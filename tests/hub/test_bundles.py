"""Bundles: what is in one, and that no route leads out of it."""

import json

import pytest

from mcpyard import Change, Client, MCPError
from tests.support.programs import MCPYARD, NEW, OLD, Hub, kitchen, mcpyard, scripted, write_config
from tests.support.wire import Http, request, stateless, tool

LONG = "a_tool_whose_name_is_far_too_long_to_be_offered_as_it_is"
READS_ANYTHING = {
    "initialize": {"capabilities": {"resources": {"subscribe": True}}, "instructions": "Files."},
    "results": {
        "resources/list": {"resources": []},
        "resources/templates/list": {
            "resourceTemplates": [{"uriTemplate": "file:///{+path}", "name": "f"}]
        },
        "resources/read": {"contents": [{"uri": "file:///x", "text": "read"}]},
        "example/dump": {"everything": True},
    },
}
MANY = [
    {
        "name": f"report_{n}",
        "description": f"Summarise ledger {n}.",
        "inputSchema": {"type": "object"},
    }
    for n in range(128)
]
FORECAST = {
    "name": "forecast",
    "description": "Tell tomorrow's weather in a city.",
    "inputSchema": {"type": "object", "properties": {"days": {"type": "integer"}}},
}
SERVERS = {
    "k": kitchen(prefix="cook", tools={"fail": {"name": "echo_too"}}),
    "k__2": scripted({"validate": False}, tools=[{"name": LONG}]),
    "files": scripted(**READS_ANYTHING),
    "big": scripted(tools=[*MANY, FORECAST]),
}
BUNDLES = {
    "talk": {"include": ["k__echo*", "k__muse", "k__recipe", "k__kitchen://shelf/*"]},
    "docs": {"include": ["files__file:///docs/*"], "exclude": ["files__file:///docs/secret"]},
    "office": {
        "bundles": ["talk", "docs", "office", "gone"],
        "include": [f"k__2__{LONG}", "cook__add"],
        "exclude": ["k__muse"],
    },
    "all-of-k": {"include": ["k__*"], "exclude": ["k__kitchen://shelf/{number}"]},
    "find": {
        "include": ["big__*", "k__2__mirror"],
        "bundles": ["talk"],
        "search": True,
        "pinned": ["k__echo"],
    },
}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundles")
    env = {"MCPYARD_HOME": str(folder), "HF_HUB_OFFLINE": "1", "HF_HOME": str(folder)}
    with Hub(folder, SERVERS, top_level={"bundles": BUNDLES}, env=env) as started:
        started.wait_for("ready", 4)
        yield started


async def names(client):
    return [tool.name for tool in await client.list_tools()]


@pytest.mark.parametrize(("door", "revision"), [("mcp", NEW), ("mcp", OLD), ("sse", "2024-11-05")])
async def test_a_bundle_has_what_its_patterns_and_its_inner_bundles_name(hub, door, revision):
    async with hub.client(
        f"/{door}/office", protocol=revision, transport="sse" if door == "sse" else None
    ) as client:
        echo, shortened = await names(client)

        assert (echo, shortened[:12] in "k__2__a_tool_whose") == ("cook__echo", True)
        assert (await client.call_tool(echo, {"text": "hi"})).text == "hi"
        assert (await client.get_prompt("cook__recipe", {"dish": "pie"})).text
        assert (await client.read_resource("kitchen://shelf/1")).text == "shelf 1"
        assert (await client.read_resource("file:///docs/a.txt")).text == "read"
        assert (await client.complete("kitchen://shelf/{number}", "number", "1")).values
        assert await client.list_resources() == []
    hub.wait_for("bundle office: the pattern 'cook__add' is without effect")
    hub.wait_for("bundle office: the bundle 'gone' is without effect")
    assert "bundle office: the pattern 'k__muse'" not in hub.output


async def test_a_pattern_for_one_server_takes_nothing_from_a_namesake(hub):
    async with hub.client("/mcp/all-of-k") as client:
        assert all(name.startswith("cook__") for name in await names(client))
        assert "Files." not in client.instructions


OUTSIDE = [
    ("office", "tools/call", tool("cook__add", a=1)),
    ("office", "tools/call", tool("cook__muse")),
    ("office", "tools/call", tool("cook__echo_too")),
    ("office", "tools/call", tool("k__2__pid")),
    ("office", "tools/call", tool("big__forecast")),
    ("office", "resources/read", {"uri": "kitchen://note"}),
    ("office", "resources/read", {"uri": "kitchen://k__note"}),
    ("docs", "prompts/get", tool("cook__recipe", dish="pie")),
    ("docs", "example/dump", {}),
    ("docs", "files__example/dump", {}),
    (
        "docs",
        "completion/complete",
        {
            "ref": {"type": "ref/prompt", "name": "cook__recipe"},
            "argument": {"name": "dish", "value": ""},
        },
    ),
    (
        "docs",
        "completion/complete",
        {
            "ref": {"type": "ref/resource", "uri": "file:///{+path}"},
            "argument": {"name": "path", "value": ""},
        },
    ),
    ("all-of-k", "resources/read", {"uri": "kitchen://shelf/1"}),
    *(
        ("docs", "resources/read", {"uri": f"file://{path}"})
        for path in (
            "/etc/passwd",
            "files__/etc/passwd",
            "/docs/../etc/passwd",
            "/docs/%2e%2E/etc/passwd",
            "/docs/..%2fetc",
            "/docs/secret",
            "/docs/%73ecret",
            "/docs/SECRET",
            "/docs//secret",
            "/docs/./secret",
            "/docs/secret?x",
        )
    ),
]


@pytest.mark.parametrize(("bundle", "method", "params"), OUTSIDE)
def test_what_is_outside_cannot_be_reached(hub, bundle, method, params):
    with Http(f"{hub.url}/{bundle}") as inside, Http(hub.url) as whole:
        refused = inside.ask(stateless(method, params))
        assert refused["error"]["code"] in (-32601, -32602)
        assert "forecast?" not in refused["error"]["message"]
        if method != "example/dump":
            allowed = whole.ask(stateless(method, params, capabilities={"sampling": {}}))
            assert "result" in allowed, "it is the bundle that refuses, not the server"


def test_what_is_outside_cannot_be_watched_and_a_session_stays_in_its_bundle(hub):
    uris = ["kitchen://note", "file:///docs/a", "file:///etc/passwd"]
    with Http(f"{hub.url}/office") as http:
        listen = http.post(
            stateless("subscriptions/listen", {"notifications": {"resourceSubscriptions": uris}})
        )
        assert listen.next()["params"]["notifications"] == {
            "resourceSubscriptions": ["file:///docs/a"]
        }

        http.handshake()
        assert http.send("POST", request("tools/list"), path="/mcp").status == 404
        unknown = http.send("POST", request("tools/list"), path="/mcp/offise")
        assert (unknown.status, "office" in unknown.json()["error"]["message"]) == (404, True)


@pytest.mark.parametrize("revision", [OLD, NEW])
@pytest.mark.slow
async def test_a_client_follows_changes_to_its_bundle_and_to_its_servers(start_hub, revision):
    servers = {"k": kitchen()}
    hub = start_hub(servers, top_level={"bundles": {"b": {"include": ["k__grow", "k__new_*"]}}})
    hub.wait_for("ready")
    async with hub.client("/mcp/b", protocol=revision) as client, client.watch() as changes:
        await client.call_tool("k__grow", {"name": "new_one"})
        assert (await anext(changes), await names(client)) == (
            Change("tools"),
            ["k__grow", "k__new_one"],
        )

        hub.config.write_text(
            json.dumps({"mcpServers": servers, "bundles": {"b": {"include": ["k__echo"]}}})
        )

        assert (await anext(changes), await names(client)) == (Change("tools"), ["k__echo"])
        with pytest.raises(MCPError, match="Unknown tool"):
            await client.call_tool("k__grow", {"name": "new_two"})


async def test_a_bundle_on_stdio_and_through_connect(hub, tmp_path):
    config = write_config(tmp_path, {"k": kitchen()}, bundles={"b": {"include": ["k__echo"]}})
    private = Client(
        [*MCPYARD, "serve", config, "--stdio", "--bundle", "b"], env={"MCPYARD_HOME": str(tmp_path)}
    )
    shared = Client(
        [*MCPYARD, "connect", "--bundle", "talk"],
        env={"MCPYARD_HOME": str(hub.config.parent)},
        cwd=hub.config.parent,
    )
    async with private, shared:
        assert (await private.call_tool("k__echo", {"text": "hi"})).text == "hi"
        assert (await names(private), await names(shared)) == (
            ["k__echo"],
            ["cook__echo", "cook__muse"],
        )
    assert "The bundles are: b" in mcpyard("serve", config, "--stdio", "--bundle", "c").stderr


@pytest.mark.parametrize("revision", [OLD, NEW])
async def test_too_many_tools_become_two_that_find_and_call_the_rest(hub, revision):
    async with hub.client("/mcp/find", protocol=revision, on_sample=lambda _: "Hm.") as client:

        async def find(query, **more):
            found = (
                await client.call_tool("find_tools", {"query": query, **more})
            ).structured_content
            assert found["mode"] in ("hybrid", "keyword")
            return found["tools"]

        async def call(name, arguments=None):
            return await client.call_tool("call_tool", {"name": name, "arguments": arguments})

        assert await names(client) == ["find_tools", "call_tool", "cook__echo"]
        assert (await find("weather tomorrow"))[0] == FORECAST | {"name": "big__forecast"}
        assert len(await find("summarise a ledger", limit=7)) == 7
        assert "cook__add" not in [
            found["name"] for found in await find("add two numbers", limit=50)
        ]

        assert json.loads((await call("big__forecast", '{"days": "2"}')).text)["arguments"] == {
            "days": 2
        }
        unchecked = await client.call_tool("call_tool", {"name": "k__2__mirror"})
        assert "arguments" not in json.loads(unchecked.text)
        assert (await call("cook__muse")).text == "Hm."
        assert "expected integer" in (await call("big__forecast", {"days": "soon"})).text
        for outside in ("cook__add", "call_tool"):
            refused = await call(outside, {"a": 1})
            assert (refused.is_error, "Unknown tool" in refused.text) == (True, True)
        assert (await client.call_tool("find_tools", {})).is_error
