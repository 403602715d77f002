"""Questions and notifications across the eras, and to the right caller."""

import asyncio
import json

import pytest

from mcpyard import Client, MCPError
from tests.support.journal import Journal
from tests.support.programs import AUTH, KITCHEN, NEW, OLD, kitchen, scripted
from tests.support.wire import PREFIX, Http, Response, request, stateless, text_of, tool

FORM = {"message": "Name?", "requestedSchema": {"type": "object", "properties": {}}, "x-odd": [1]}
ASK = tool("old__ask", method="elicitation/create", params=FORM)
ACCEPT = {"action": "accept", "content": {}, "x-odd": [2]}
CAN_ANSWER = {"elicitation": {}}
PIE = {"dish": "pie", "extras": []}


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path)


@pytest.fixture
def old_server(start_hub, journal, cleanup):
    def start(keys=None, **script):
        hub = start_hub({"old": scripted(keys, journal=journal.path, **script)})
        return cleanup.enter_context(Http(hub.url))

    return start


def call(http, params, capabilities=CAN_ANSWER, **more):
    return http.ask(stateless("tools/call", params | more, capabilities=capabilities))


def answering(asked, answer=ACCEPT):
    responses = dict.fromkeys(asked["inputRequests"], answer)
    return {"inputResponses": responses, "requestState": asked["requestState"]}


def test_a_new_client_answers_an_old_server_and_the_tool_runs_once(old_server, journal):
    http = old_server()

    asked = call(http, ASK)["result"]
    final = call(http, ASK, **answering(asked))

    assert asked["resultType"] == "input_required"
    assert list(asked["inputRequests"].values()) == [
        {"method": "elicitation/create", "params": FORM}
    ]
    assert json.loads(text_of(final)) == {"result": ACCEPT}
    assert len(journal.of("tools/call")) == 1


def test_a_parked_call_is_bound_to_its_request_and_used_once(old_server):
    http = old_server()
    asked = call(http, ASK)["result"]
    retry = answering(asked)
    other_request = tool("old__ask", method="elicitation/create", params=FORM | {"message": "Pay?"})

    refused = [
        call(http, other_request, **retry),
        call(http, tool("old__pid"), **retry),
        call(http, ASK, **retry | {"requestState": "A" + asked["requestState"]}),
    ]
    asked_again = call(http, ASK, requestState=asked["requestState"])["result"]
    refused.append(call(http, ASK, **retry))

    assert [reply["error"]["code"] for reply in refused] == [-32602] * 4
    assert asked_again["inputRequests"] == asked["inputRequests"]
    assert "accept" in text_of(call(http, ASK, **answering(asked_again)))


async def test_a_parked_call_expires_and_its_tool_is_cancelled(start_hub, cleanup):
    hub = start_hub({"k": kitchen(protocol=OLD, questionTimeout=0.2, isolation="project")})
    http = cleanup.enter_context(Http(hub.url))
    hang = tool("k__hang", ask=True)
    asked = call(http, hang, {"sampling": {}})["result"]

    assert text_of(call(http, tool("k__wait_for", event="hang ended"))) == "1"
    assert "expired" in call(http, hang, **answering(asked))["error"]["message"]


@pytest.mark.slow
def test_parked_calls_are_capped_and_abandoned_ones_swallow_no_questions(old_server):
    http = old_server()

    parked = [call(http, ASK)["result"] for _ in range(256)]

    assert "256 calls" in call(http, ASK)["error"]["message"]
    assert "accept" in text_of(call(http, ASK, **answering(parked[100])))
    assert call(http, ASK)["result"]["resultType"] == "input_required"


@pytest.mark.parametrize(
    ("question", "response"),
    [
        ({"method": "elicitation/create", "params": FORM}, {"error": -32601}),
        ({"method": "roots/list"}, {"result": {"roots": []}}),
        ({"method": "ping"}, {"result": {}}),
        ({"method": "sampling/createMessage", "params": {}}, {"error": -1}),
        ({"method": "no/such"}, {"error": -32601}),
    ],
)
def test_what_the_caller_cannot_answer_is_refused(old_server, question, response):
    got = json.loads(text_of(call(old_server(), tool("old__ask", **question), {})))
    assert {key: value.get("code", value) for key, value in got.items()} == response


def test_an_old_client_may_answer_with_an_error(old_server):
    http = old_server()
    http.handshake(OLD, CAN_ANSWER)
    stream = http.post(request("tools/call", ASK))
    error = {"code": -1, "message": "Not now."}

    http.post({"jsonrpc": "2.0", "id": stream.next()["id"], "error": error})

    assert json.loads(text_of(stream.json())) == {"error": error}


def test_an_old_client_stops_being_asked_when_the_server_gives_up(old_server):
    http = old_server()
    http.handshake(OLD, CAN_ANSWER)
    stream = http.post(request("tools/call", ASK))
    question = stream.next()

    http.post(request("tools/call", tool("old__crash"))).json()

    withdrawal, response = stream.messages()
    assert withdrawal["params"] == {"requestId": question["id"]}
    assert "exited with code 7" in response["error"]["message"]


async def test_an_old_client_that_cancels_in_mid_question_stops_an_old_servers_tool(start_hub):
    async def never_answer(request):
        hanging.cancel()
        await asyncio.Event().wait()

    hub = start_hub({"k": kitchen(protocol=OLD)})
    async with hub.client(protocol=OLD, on_sample=never_answer) as client:
        hanging = asyncio.create_task(client.call_tool("k__hang", {"ask": True}))
        assert (await client.call_tool("k__wait_for", {"event": "hang ended"})).text == "1"


def test_an_error_that_demands_a_visit_becomes_a_question_for_a_new_client(old_server):
    http = old_server()
    page = {
        "mode": "url",
        "message": "Sign in.",
        "url": "https://example.com",
        "elicitationId": "1",
    }
    error = {"code": -32042, "message": "Sign in first.", "data": {"elicitations": [page]}}
    params, can_visit = tool("old__reply", error=error), {"elicitation": {"url": {}}}

    asked = call(http, params, can_visit)["result"]["inputRequests"]
    declined = call(
        http, params, can_visit, inputResponses={key: {"action": "decline"} for key in asked}
    )
    unable = call(http, params)["error"]
    http.handshake(OLD, can_visit)

    assert list(asked.values()) == [{"method": "elicitation/create", "params": page}]
    assert "declined" in declined["error"]["message"]
    assert (unable["code"], "https://example.com" in unable["message"]) == (-32603, True)
    assert http.ask(request("tools/call", params))["error"] == error


@pytest.mark.parametrize("revision", [OLD, NEW])
def test_unknown_fields_and_methods_survive(old_server, revision):
    odd = {"x-odd": {"big": 2**80, "list": [None]}, "_meta": {"example.com/odd": True}}
    definition = {"name": "odd", "inputSchema": {"type": "object"}, **odd}
    http = old_server(tools=[definition], results={"example/count": {"count": 3}})
    build = stateless
    if revision == OLD:
        http.handshake()

        def build(method, params=None, meta=None):
            return request(method, {**(params or {}), "_meta": meta or {}})

    listed = http.ask(build("tools/list"))["result"]["tools"][-1]
    sent = build("tools/call", tool("old__odd") | {"x-odd": 1}, meta={"traceparent": "00-1-2-01"})
    arrived = json.loads(text_of(http.ask(sent)))
    result = http.ask(build("tools/call", tool("old__reply", result={"content": [], **odd})))[
        "result"
    ]

    assert listed == definition | {"name": "old__odd"}
    assert (arrived["x-odd"], arrived["_meta"]["traceparent"]) == (1, "00-1-2-01")
    assert not any(key.startswith(PREFIX) for key in arrived["_meta"])
    assert (result["x-odd"], result["_meta"]["example.com/odd"]) == (odd["x-odd"], True)
    assert http.ask(build("example/count"))["result"]["count"] == 3
    assert http.ask(build("old__example/count"))["result"]["count"] == 3
    assert http.ask(build("old__tools/call", tool("pid")))["error"]["code"] == -32601


def test_structured_content_that_an_old_client_would_reject_becomes_text(old_server):
    listing = {"name": "n", "inputSchema": {"type": "object"}, "outputSchema": {"type": "array"}}
    http = old_server(tools=[listing])
    params = tool("old__reply", result={"content": [], "structuredContent": [1, 2]})
    assert call(http, params)["result"]["structuredContent"] == [1, 2]

    http.handshake()

    assert http.ask(request("tools/call", params))["result"] == {
        "content": [{"type": "text", "text": "[1, 2]"}]
    }
    assert "outputSchema" not in http.ask(request("tools/list"))["result"]["tools"][-1]


def test_logs_outside_any_call_reach_clients_with_a_session_at_their_own_level(old_server):
    http = old_server(initialize={"capabilities": {"tools": {}, "logging": {}}})
    logs = [
        {"method": "notifications/message", "params": {"level": x, "data": x}}
        for x in ("info", "error")
    ]
    http.handshake()
    http.ask(request("logging/setLevel", {"level": "warning"}))

    http.ask(request("tools/call", tool("old__notify", before=[], after=logs)))

    assert http.send("GET").next()["params"] == {"level": "error", "data": "error"}


@pytest.mark.parametrize(("upstream", "transport"), [(OLD, "http"), (NEW, "http"), (NEW, "stdio")])
async def test_progress_and_questions_of_concurrent_callers_never_cross(
    start_hub, start_server, upstream, transport
):
    place = kitchen() if transport == "stdio" else {"url": start_server(KITCHEN).url}
    hub = start_hub({"k": place | {"protocol": upstream}})
    everyone_asked = asyncio.Barrier(6)

    async def dine(label, revision):
        heard = []

        async def answer(request):
            heard.append(request.message)
            await everyone_asked.wait()
            return PIE

        async with hub.client(protocol=revision, on_elicit=answer) as client:
            await client.call_tool(
                "k__order", {"label": label}, on_progress=lambda p: heard.append(p.message)
            )
        assert heard == [label, f"What will it be? {label}", label]

    await asyncio.gather(*(dine(f"table {n}", (OLD, NEW)[n % 2]) for n in range(6)))


async def test_an_old_stdio_servers_question_goes_to_the_oldest_call_that_can_answer(start_hub):
    hub = start_hub({"k": kitchen(protocol=OLD, isolation="project")})
    async with hub.client() as mute, hub.client(on_elicit=lambda request: PIE) as able:
        older = asyncio.create_task(mute.call_tool("k__wait_for", {"event": "served"}))
        hanging = asyncio.create_task(mute.call_tool("k__hang"))
        await mute.call_tool("k__wait_for", {"event": "hang"})

        assert (await able.call_tool("k__order")).text == "pie with []"

        await able.call_tool("k__signal", {"event": "served"})
        assert (await older).text == "1"
        hanging.cancel()


def test_clients_that_use_the_same_request_id_get_their_own_replies(start_hub, cleanup):
    hub = start_hub({"k": kitchen(isolation="project")})
    clients = [cleanup.enter_context(Http(hub.url)) for _ in range(4)]
    for http in clients[:2]:
        http.handshake()
    builders = [request, request, stateless, stateless]
    for number in range(4):
        for _ in range(number):
            call(clients[3], tool("k__signal", event=f"e{number}"))
    waits = [tool("k__wait_for", event=f"e{number}", times=number + 1) for number in range(4)]
    connections = [
        http.start("POST", build("tools/call", wait, id=1))
        for http, build, wait in zip(clients, builders, waits, strict=True)
    ]

    for number in (2, 0, 3, 1):
        call(clients[3], tool("k__signal", event=f"e{number}"))

    replies = [Response(connection).json() for connection in connections]
    assert [(reply["id"], text_of(reply)) for reply in replies] == [
        (1, f"{n}") for n in (1, 2, 3, 4)
    ]


@pytest.mark.parametrize("revision", [OLD, NEW])
async def test_a_tool_that_must_be_a_task_works_for_any_client(start_hub, revision):
    hub = start_hub({"other": scripted(), "k": kitchen()})
    async with hub.client(protocol=revision, on_elicit=lambda request: True) as client:
        assert (await client.call_tool("k__bake")).text == "baked"
        with pytest.raises(MCPError):
            await client.task("k__made-up").state()


@pytest.mark.parametrize(("revision", "upstream"), [(OLD, OLD), (OLD, NEW), (NEW, NEW)])
async def test_each_client_is_asked_for_its_own_roots(start_hub, revision, upstream):
    hub = start_hub({"k": kitchen(protocol=upstream)})
    for roots in (["file:///one"], ["file:///two", "file:///three"], []):
        async with hub.client(protocol=revision, roots=roots) as client:
            assert (await client.call_tool("k__where")).text == (" ".join(roots) or "none")


@pytest.mark.parametrize("upstream", [OLD, NEW])
async def test_configured_roots_win_and_a_remote_client_supplies_none(
    start_hub, tmp_path, upstream
):
    hub = start_hub(
        {"set": kitchen(protocol=upstream, roots=["."]), "open": kitchen(protocol=upstream)}
    )
    for revision in (OLD, NEW):
        headers = AUTH | {"X-Forwarded-For": "192.0.2.7"}
        async with Client(hub.url, headers=headers, protocol=revision, roots=["/"]) as remote:
            assert (await remote.call_tool("open__where")).text == "none"
            assert (await remote.call_tool("set__where")).text == tmp_path.as_uri()
        async with hub.client(protocol=revision, roots=["/"]) as local:
            assert (await local.call_tool("set__where")).text == tmp_path.as_uri()


@pytest.mark.parametrize("revision", [OLD, NEW])
@pytest.mark.parametrize("ending", ["finishes", "is cancelled"])
async def test_a_question_outlives_the_other_call_that_it_was_taken_to_be_from(
    start_hub, revision, ending
):
    hub, asked = start_hub({"k": kitchen(protocol=OLD, questionTimeout=3, isolation="project")}), []

    async def answer(request):
        asked.append(request)
        if len(asked) == 1 and ending == "finishes":
            await other.call_tool("k__signal", {"event": "go"})
            await other.call_tool("k__wait_for", {"event": "go"})
        elif len(asked) == 1:
            older.cancel()
            await asyncio.Event().wait()
        return "Answered."

    async with hub.client(protocol=revision, on_sample=answer) as client, hub.client() as other:
        older = asyncio.create_task(
            client.call_tool("k__wait_for", {"event": "go", "announce": "waiting"})
        )
        await other.call_tool("k__wait_for", {"event": "waiting"})

        assert (await client.call_tool("k__muse")).text == "Answered."

        assert len(asked) == (1 if ending == "finishes" else 2)
        assert older.cancelled() or (await older).text == "1"


async def test_an_answer_does_not_queue_behind_calls_that_wait_for_it(start_hub):
    hub = start_hub({"k": kitchen(protocol=OLD, maxCalls=1)})

    async def answer(request):
        running = asyncio.Event()
        blockers.append(
            asyncio.create_task(client.call_tool("k__hang", on_progress=lambda _: running.set()))
        )
        await running.wait()
        return "Through."

    blockers = []
    async with hub.client(on_sample=answer) as client:
        assert (await client.call_tool("k__muse")).text == "Through."
        blockers[0].cancel()


def test_an_old_client_that_never_answers_is_told_so(old_server):
    http = old_server({"questionTimeout": 0.2})
    http.handshake(OLD, CAN_ANSWER)
    assert "No answer came within 0.2 s" in http.ask(request("tools/call", ASK))["error"]["message"]


def test_a_log_that_cannot_be_attributed_reaches_no_bystander(start_hub, cleanup):
    hub = start_hub({"old": scripted({"isolation": "project"}), "own": scripted()})
    one, two, bystander = clients = [cleanup.enter_context(Http(hub.url)) for _ in range(3)]
    for number, http in enumerate(clients):
        http.handshake(name=f"client {number}")
    hanging = one.post(
        request("tools/call", tool("old__hang") | {"_meta": {"progressToken": 1}}, id=1)
    )
    hanging.next()

    def log(text):
        return [{"method": "notifications/message", "params": {"level": "info", "data": text}}]

    two.ask(request("tools/call", tool("old__notify", before=log("private"))))
    one.post({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}})
    assert hanging.messages() == []
    two.ask(request("tools/call", tool("old__notify", before=[], after=log("stray"))))

    for http, text in ((two, "two's"), (bystander, "its own")):
        http.ask(request("tools/call", tool("own__notify", before=[], after=log(text))))
        assert http.send("GET").next()["params"]["data"] == text


@pytest.mark.slow
def test_roots_that_come_late_still_count(start_hub, cleanup):
    http = cleanup.enter_context(Http(start_hub({"k": kitchen(protocol=OLD)}).url))
    http.handshake(OLD, {"roots": {}})
    question, early = http.post(request("tools/call", tool("k__where"))).messages()

    http.post(
        {"jsonrpc": "2.0", "id": question["id"], "result": {"roots": [{"uri": "file:///late"}]}}
    )

    assert http.send("GET").next()["method"].endswith("list_changed")
    assert (text_of(early), text_of(http.ask(request("tools/call", tool("k__where"))))) == (
        "",
        "file:///late",
    )


def test_a_change_is_announced_even_behind_logs_that_nobody_read(old_server):
    http = old_server(initialize={"capabilities": {"resources": {"subscribe": True}}})
    http.handshake()
    http.ask(request("resources/subscribe", {"uri": "a://b"}))
    logs = [
        {"method": "notifications/message", "params": {"level": "info", "data": "x" * 100_000}}
    ] * 10
    update = {"method": "notifications/resources/updated", "params": {"uri": "a://b"}}

    http.ask(request("tools/call", tool("old__notify", before=[], after=[*logs, update])))

    standing = http.send("GET")
    while (message := standing.next())["method"] == "notifications/message":
        pass
    assert message["params"] == {"uri": "a://b"}
