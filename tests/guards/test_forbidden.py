"""Each route to a forbidden thing, for each way of forbidding it. None gets through."""

import json

import pytest

from mcpyard import Client, MCPError
from tests.support.journal import Journal
from tests.support.programs import NEW, OLD, kitchen, scripted
from tests.support.tokens import bearer, new_token
from tests.support.wire import Http, failure_of, initialize, request, stateless, tool

TASKS = {"extensions": {"io.modelcontextprotocol/tasks": {}}}
FORMS = {"elicitation": {}}
TEMPLATE = "vault://safe/{name}"
VAULT = {
    "initialize": {
        "capabilities": {"resources": {"subscribe": True}, "prompts": {}, "completions": {}}
    },
    "tools": [{"name": "secret", "inputSchema": {"type": "object"}}],
    "results": {
        "prompts/list": {"prompts": [{"name": "secret"}, {"name": "hello"}]},
        "prompts/get": {"messages": []},
        "resources/list": {"resources": [{"uri": "vault://secret", "name": "s"}]},
        "resources/templates/list": {
            "resourceTemplates": [
                {"uriTemplate": TEMPLATE, "name": "safe"},
                {"uriTemplate": "vault://hall/{+name}", "name": "hall"},
                {"uriTemplate": "file:{+name}", "name": "file"},
                {"uriTemplate": "https:{+name}", "name": "page"},
            ]
        },
        "resources/read": {"contents": []},
        "completion/complete": {"completion": {"values": []}},
        "vault/secret": {},
    },
}
FORBIDDEN = ["v__secret", "v__vault://secret", "v__vault://safe/*"]
FORBIDDEN += ["v__file:///srv/secret", "v__https://vault.test/secret"]
OPEN = {"include": ["v__*", "k__*"], "exclude": FORBIDDEN}
ARGUMENT = {"argument": {"name": "name", "value": "secret"}}

ROUTES = {
    "its name": ("tools/call", tool("v__secret")),
    "the server's own name": ("tools/call", tool("secret")),
    "a second name in another case": ("tools/call", tool("v__mirror") | {"Name": "secret"}),
    "a prompt": ("prompts/get", {"name": "v__secret"}),
    "a listed resource": ("resources/read", {"uri": "vault://secret"}),
    "its qualified URI": ("resources/read", {"uri": "vault://v__secret"}),
    "its URI in another case": ("resources/read", {"uri": "vault://SECRET"}),
    "its URI encoded": ("resources/read", {"uri": "vault://%73ecret"}),
    "a second URI": ("resources/read", {"uri": "vault://hall/a", "URI": "vault://secret"}),
    "a template": ("resources/read", {"uri": "vault://safe/secret"}),
    "a step up": ("resources/read", {"uri": "vault://hall/../safe/secret"}),
    "a step up with a tab in it": ("resources/read", {"uri": "vault://hall/.\t./safe/secret"}),
    "its URI and a space": ("resources/read", {"uri": "vault://secret "}),
    "a file by its host": ("resources/read", {"uri": "file://localhost/srv/secret"}),
    "a file with one slash": ("resources/read", {"uri": "file:/srv/secret"}),
    "a file with a backslash": ("resources/read", {"uri": "file:///srv\\secret"}),
    "a page by its port": ("resources/read", {"uri": "https://vault.test:443/secret"}),
    "completing a template": (
        "completion/complete",
        {"ref": {"type": "ref/resource", "uri": TEMPLATE}} | ARGUMENT,
    ),
    "completing a prompt": (
        "completion/complete",
        {"ref": {"type": "ref/prompt", "name": "v__secret"}} | ARGUMENT,
    ),
    "a prefixed method": ("v__tools/call", tool("secret")),
    "a method of its own": ("v__vault/secret", {"what": "secret"}),
}


@pytest.fixture(scope="module")
def journal(shared_hub):
    return Journal(shared_hub.folder)


@pytest.fixture(scope="module")
def hub(shared_hub, journal):
    return shared_hub(
        {
            "v": scripted({"shared": True}, journal=journal.path, **VAULT),
            "k": kitchen(shared=True),
            "far": scripted(),
        },
        bundles={
            "open": OPEN,
            "open-search": OPEN | {"search": True},
            "all": {"include": ["*"]},
            "all-search": {"include": ["*"], "search": True},
        },
        policy=[{"match": m, "action": "deny", "principals": ["ruled"]} for m in FORBIDDEN],
        clients={"*": {"resourcesAsTools": True, "promptsAsTools": True, "previewBytes": 2000}},
        search={"keywordsOnly": True},
    )


@pytest.fixture(scope="module")
def tokens(hub):
    return {
        "bundled": bearer(new_token(hub, "bundled", bundles=["open", "open-search"])),
        "ruled": bearer(new_token(hub, "ruled")),
        "free": bearer(new_token(hub, "free")),
    }


@pytest.fixture(params=["bundled", "ruled"])
def who(request):
    return request.param


@pytest.fixture
def caller(hub, tokens, who, journal):
    """Whatever the test does, the server never hears of anything secret."""
    before = len(journal.events())
    with Http(hub.url, tokens[who]) as http:
        yield http
    for event in journal.events()[before:]:
        assert "ecret" not in json.dumps(event).lower(), event


def refused(reply):
    return "error" in reply or reply["result"].get("isError") is True


@pytest.mark.parametrize("route", ROUTES)
def test_no_request_gets_through(caller, route):
    method, params = ROUTES[route]
    assert refused(caller.ask(stateless(method, params)))
    caller.handshake("2025-03-26")
    assert refused(caller.ask(request(method, params)))
    batch = caller.ask([request(method, params, id=1), request("ping", id=2)])
    assert {reply["id"]: refused(reply) for reply in batch} == {1: True, 2: False}


@pytest.mark.parametrize("route", ["its name", "a prompt", "a template", "completing a template"])
def test_the_same_requests_work_for_someone_else(hub, tokens, journal, route):
    before = len(journal.events())
    with Http(hub.url, tokens["free"]) as http:
        assert not refused(http.ask(stateless(*ROUTES[route])))
    assert "ecret" in json.dumps(journal.events()[before:])


@pytest.mark.parametrize(
    "params",
    [
        tool("call_tool", name="v__secret"),
        tool("hub__read_resource", uri="vault://secret"),
        tool("hub__get_prompt", name="v__secret"),
        tool("call_tool", name="hub__read_resource", arguments={"uri": "vault://safe/secret"}),
    ],
)
def test_no_tool_of_the_hubs_own_gets_through(caller, who, params):
    path = "/mcp/open-search" if who == "bundled" else "/mcp/all-search"
    allowed = tool("call_tool", name="v__mirror")
    assert not refused(caller.send("POST", stateless("tools/call", allowed), path=path).json())
    assert refused(caller.send("POST", stateless("tools/call", params), path=path).json())


def test_another_bundle_does_not_help(caller):
    assert refused(caller.send("POST", stateless(*ROUTES["its name"]), path="/mcp/all").json())


@pytest.mark.parametrize(("path", "protocol"), [("/mcp", NEW), ("/mcp", OLD), ("/sse", None)])
async def test_nothing_forbidden_is_listed_found_or_watched(hub, caller, who, path, protocol):
    path += "/open" if who == "bundled" else ""
    async with Client(hub.origin + path, headers=caller.headers, protocol=protocol) as client:
        lists = (
            await client.list_tools(),
            await client.list_prompts(),
            await client.list_resources(),
            await client.list_resource_templates(),
        )
        assert all(lists)
        assert "secret" not in str(lists)
        assert TEMPLATE not in str(lists)
        assert await failure_of(client.call_tool("v__secret"))
        with pytest.raises(MCPError, match="Unknown tool") as near_miss:
            await client.call_tool("v__secrit")
        assert "v__secret" not in str(near_miss.value)


def test_search_finds_nothing_forbidden(caller, who):
    path = "/mcp/open-search" if who == "bundled" else "/mcp/all-search"
    call = stateless("tools/call", tool("find_tools", query="secret mirror"))
    found = caller.send("POST", call, path=path).json()["result"]["structuredContent"]["tools"]
    assert {definition["name"] for definition in found} - {"far__mirror"} == {"v__mirror"}


def test_a_subscription_takes_only_what_is_allowed(caller):
    uris = ["vault://secret", "vault://safe/secret", "vault://hall/a"]
    listen = stateless("subscriptions/listen", {"notifications": {"resourceSubscriptions": uris}})
    accepted = caller.post(listen).next()["params"]["notifications"]
    assert accepted == {"resourceSubscriptions": ["vault://hall/a"]}
    caller.handshake()
    caller.ask(request("resources/subscribe", {"uri": "vault://secret"}))


def test_anothers_session_is_not_found(hub, tokens, caller):
    with Http(hub.url, tokens["free"]) as other:
        session = {"Mcp-Session-Id": other.post(initialize()).headers["mcp-session-id"]}
        for verb, body in [("POST", request(*ROUTES["its name"])), ("GET", None), ("DELETE", None)]:
            assert caller.send(verb, body, session).status == 404
        endpoint = other.send("GET", path="/sse").next_data()
        assert caller.send("POST", request(*ROUTES["its name"]), path=endpoint).status == 404
        assert other.post(request("ping"), session).status == 200


def test_anothers_task_is_not_found(hub, tokens, caller):
    with Http(hub.url, tokens["free"]) as other:
        task = other.ask(stateless("tools/call", tool("k__bake"), capabilities=TASKS | FORMS))
        task_id = task["result"]["taskId"]
        for method in ("tasks/get", "tasks/update", "tasks/cancel"):
            for guess in (task_id, task_id.rpartition(".")[0]):
                reply = caller.ask(stateless(method, {"taskId": guess}, capabilities=TASKS))
                assert "no such task" in reply["error"]["message"]
        own = other.ask(stateless("tasks/get", {"taskId": task_id}, capabilities=TASKS | FORMS))
        assert own["result"]["status"] in ("working", "input_required")


def test_anothers_parked_call_cannot_be_taken_over(hub, tokens, caller):
    with Http(hub.url, tokens["free"]) as other:
        asked = other.ask(stateless("tools/call", tool("k__order"), capabilities=FORMS))["result"]
        answers = {key: {"action": "decline"} for key in asked["inputRequests"]}
        retry = tool("k__order") | {
            "requestState": asked["requestState"],
            "inputResponses": answers,
        }
        assert "error" in caller.ask(stateless("tools/call", retry, capabilities=FORMS))
        assert not refused(other.ask(stateless("tools/call", retry, capabilities=FORMS)))


def test_anothers_stored_result_is_not_found(hub, tokens, caller):
    with Http(hub.url, tokens["free"]) as other:
        long = other.ask(stateless("tools/call", tool("k__echo", text="x" * 5000)))["result"]
        (link,) = (block["uri"] for block in long["content"] if "uri" in block)
        assert refused(caller.ask(stateless("resources/read", {"uri": link})))
        assert not refused(other.ask(stateless("resources/read", {"uri": link})))


def test_a_token_starts_no_server_outside_its_bundles(start_hub, tmp_path):
    far = Journal(tmp_path, "far")
    servers = {"v": scripted(), "far": scripted(journal=far.path)}
    hub = start_hub(servers, top_level={"bundles": {"open": {"include": ["v__*"]}}})
    hub.wait_for("far: ready")
    before = far.pids()
    with Http(hub.url, bearer(new_token(hub, "late", bundles=["open"]))) as http:
        names = [t["name"] for t in http.ask(stateless("tools/list"))["result"]["tools"]]
    assert "v__mirror" in names
    assert far.pids() == before
