"""What one caller of a library server may see of it, and of another caller's."""

import asyncio
from typing import Literal

import pytest

from mcpyard import Context, Server
from mcpyard.server.users import User
from tests.access.conftest import hosting
from tests.support.tokens import bearer
from tests.support.wire import request, stateless, tool

TASKS = {"extensions": {"io.modelcontextprotocol/tasks": {}}}
ANA, BOB = bearer("ana"), bearer("bob")


def is_staff(caller):
    return "staff" in caller.scopes


def stock(server, word, **options):
    def function(kind: Literal["a", "b"] = "a") -> str:
        return "classified"

    server.tool(function, name=f"{word}_tool", **options)
    server.prompt(function, name=f"{word}_prompt", **options)
    server.resource(f"{word}://fixed", **options)(function)
    server.resource(f"{word}://each/{{kind}}", **options)(function)
    return server


@pytest.fixture(scope="module")
def server():
    server = Server("shop", auth={"ana": User("ana", ["staff"]), "bob": "bob"}, cache_seconds=60)
    stock(stock(server, "open"), "own", visible=is_staff)
    stock(server, "failing", visible=lambda caller: is_staff(caller) or 1 / 0)
    server.mount(stock(Server("inner"), "inner", visible=is_staff))
    server.mount(stock(Server("whole"), "whole"), visible=is_staff)
    server.resource("open://each/b", name="exception", visible=is_staff)(lambda: "classified")

    @server.tool(task="optional")
    async def ask(ctx: Context) -> bool:
        return await ctx.confirm("Sure?")

    return server


@pytest.fixture(scope="module")
def http(server):
    with hosting(server) as http:
        yield http


def attempts(word):
    def complete(**ref):
        return "completion/complete", {"ref": ref, "argument": {"name": "kind", "value": ""}}

    return [
        ("tools/call", tool(f"{word}_tool")),
        ("prompts/get", {"name": f"{word}_prompt"}),
        ("resources/read", {"uri": f"{word}://fixed"}),
        ("resources/read", {"uri": f"{word}://each/a"}),
        complete(type="ref/prompt", name=f"{word}_prompt"),
        complete(type="ref/resource", uri=f"{word}://each/{{kind}}"),
        complete(type="ref/resource", uri=f"{word}://fixed"),
    ]


@pytest.mark.parametrize("word", ["own", "failing", "inner", "whole"])
def test_a_hidden_component_is_answered_for_as_if_it_were_not_there(http, word):
    for method in ("tools/list", "prompts/list", "resources/list", "resources/templates/list"):
        shown, hidden = (http.ask(stateless(method), who)["result"] for who in (ANA, BOB))
        assert (word in str(shown), word in str(hidden), "open" in str(hidden)) == (
            True,
            False,
            True,
        )
        assert (shown["ttlMs"], shown["cacheScope"]) == (60_000, "private")

    with hosting(stock(Server("bare"), "open")) as bare:
        for attempt in attempts(word):
            message = stateless(*attempt)
            assert "result" in http.ask(message, ANA)
            assert http.ask(message, BOB)["error"] == bare.ask(message)["error"]
        for misspelt in attempts(f"{word}x"):
            assert f"{word}_" not in str(http.ask(stateless(*misspelt), BOB))
    assert f"Did you mean {word}_tool" in str(http.ask(stateless(*attempts(f"{word}x")[0]), ANA))


def test_a_template_does_not_open_a_hidden_resource(http):
    read = stateless("resources/read", {"uri": "open://each/b"})
    assert ("result" in http.ask(read, ANA), "error" in http.ask(read, BOB)) == (True, True)


@pytest.mark.parametrize("has_session", [False, True])
def test_changes_to_a_hidden_resource_are_not_told(server, http, has_session):
    watched = ["own://fixed", "inner://each", "whole://fixed", "own://removed", "open://each"]
    changed = ["own://fixed", "inner://each/a", "whole://fixed", "own://removed", "open://each/b"]
    streams = []
    for who in (ANA, BOB):
        if has_session:
            http.headers = dict(who)
            http.handshake()
            for uri in watched:
                assert "result" in http.ask(request("resources/subscribe", {"uri": uri}))
            streams.append(http.send("GET"))
            http.headers = {}
        else:
            wanted = {"notifications": {"resourceSubscriptions": watched}}
            streams.append(http.post(stateless("subscriptions/listen", wanted), who))
            streams[-1].next()
    for uri in [*changed, "open://each/a"]:
        server.resource_updated(uri)

    assert [streams[0].next()["params"]["uri"] for _ in changed] == changed
    assert streams[1].next()["params"]["uri"] == "open://each/a"


def test_a_parked_call_and_a_task_are_their_starters_alone(http):
    can_ask = {"elicitation": {"form": {}}}
    asked = http.ask(stateless("tools/call", tool("ask"), capabilities=can_ask), BOB)["result"]
    answers = {key: {"action": "accept"} for key in asked["inputRequests"]}
    again = tool("ask") | {"requestState": asked["requestState"], "inputResponses": answers}
    retry = stateless("tools/call", again, capabilities=can_ask)
    assert "another caller" in http.ask(retry, ANA)["error"]["message"]
    assert http.ask(retry, BOB)["result"]["structuredContent"] == {"result": True}

    started = http.ask(stateless("tools/call", tool("ask"), capabilities=can_ask | TASKS), BOB)
    for method in ("tasks/get", "tasks/update", "tasks/cancel"):
        message = stateless(method, {"taskId": started["result"]["taskId"]}, capabilities=TASKS)
        assert ("error" in http.ask(message, ANA), "result" in http.ask(message, BOB)) == (
            True,
            True,
        )


def test_a_rule_that_would_need_awaiting_is_an_error_at_once():
    with pytest.raises(TypeError, match="not async"):
        stock(Server("s"), "any", visible=asyncio.sleep)
