import asyncio
import enum
from dataclasses import dataclass
from typing import Literal

import pydantic
import pytest

from mcpyard import Call, Caller, Client, Context, InputRequired, MCPError, Server
from mcpyard.core.call import Identity
from mcpyard.core.parking import MAX_PARKED
from mcpyard.types import ElicitResult, Image, SamplingMessage, SamplingResult, Text
from tests.support.programs import NEW

SECRET = "a secret that replicas share"
YES = {"action": "accept"}


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


@dataclass
class Order:
    dish: str
    size: Size = Size.SMALL
    extras: list[Literal["salt", "bread"]] | None = None


class Contact(pydantic.BaseModel):
    name: str = pydantic.Field(description="In full.")
    age: int | None = None


@pytest.fixture(params=["parked", "replayed"])
def server(request):
    return Server("test", stateless=request.param == "replayed")


@pytest.mark.parametrize(
    ("form", "reply", "action", "data"),
    [
        (Order, {"dish": "pie", "extras": ["salt"]}, "accept", Order("pie", extras=["salt"])),
        (Order, Order("pie", Size.LARGE), "accept", Order("pie", Size.LARGE)),
        (Contact, {"name": "A", "age": 3}, "accept", Contact(name="A", age=3)),
        (int, {"value": 3}, "accept", 3),
        (["red", "blue"], {"value": "red"}, "accept", "red"),
        ({"properties": {"n": {"type": "integer", "default": 1}}}, True, "accept", {"n": 1}),
        (Order, None, "decline", None),
        (Order, ElicitResult("cancel"), "cancel", None),
    ],
)
async def test_forms(server, connect, form, reply, action, data):
    answers, shown = [], []

    @server.tool
    async def ask(ctx: Context):
        answers.append(await ctx.elicit("Well?", form))

    def on_elicit(request):
        shown.append(request)
        return reply

    async with connect(server, on_elicit=on_elicit) as client:
        assert not (await client.call_tool("ask")).is_error
    assert [(answer.action, answer.data) for answer in answers] == [(action, data)]
    [request] = shown
    assert (request.message, request.requested_schema["type"]) == ("Well?", "object")
    kinds = {field["type"] for field in request.requested_schema["properties"].values()}
    assert kinds <= {"string", "integer", "array"}
    with pytest.raises(TypeError, match="A refusal is an Answer too"):
        bool(answers[0])


async def test_forms_that_cannot_work(server, caplog):
    @server.tool
    async def ask(ctx: Context, nested: bool):
        await ctx.elicit("Well?", list[Order] if nested else Order)

    async with Client(server, on_elicit=lambda request: {"dish": 1}) as client:
        result = await client.call_tool("ask", {"nested": False})
        assert "`dish`: expected string, got 1" in result.text
        assert (await client.call_tool("ask", {"nested": True})).is_error
    assert "MCP forms are flat" in caplog.text


async def test_every_kind_of_question_from_every_kind_of_function(server, connect, tmp_path):
    picture = SamplingMessage("user", Image(b"png", "image/png"))

    async def ask(ctx: Context):
        said = await ctx.sample(["Look.", picture], system_prompt="Be brief.", max_tokens=9)
        agreed, [root] = await asyncio.gather(ctx.confirm("Sure?"), ctx.roots())
        opened = await ctx.elicit_url("Sign in.", "https://example.com/in")
        return f"{said.text} {said.model} {agreed} {root.uri} {opened}"

    async def on_sample(request):
        assert request.messages == [SamplingMessage("user", Text("Look.")), picture]
        return SamplingResult("assistant", f"{request.system_prompt} {request.max_tokens}", "m")

    server.tool(ask)
    server.prompt(ask)
    server.resource("a://ask")(ask)
    callbacks = {"on_sample": on_sample, "on_elicit": lambda request: request.url is None}
    async with connect(server, roots=str(tmp_path), **callbacks) as client:
        requests = (
            client.call_tool("ask"),
            client.get_prompt("ask"),
            client.read_resource("a://ask"),
        )
        texts = {result.text for result in await asyncio.gather(*requests)}
    assert texts == {f"Be brief. 9 m True {tmp_path.as_uri()} False"}


async def test_the_same_question_twice_is_asked_twice(server, connect):
    @server.tool
    async def twice(ctx: Context):
        return "".join([(await ctx.sample("Next?")).text for _ in range(2)])

    letters = iter("ab")
    async with connect(server, on_sample=lambda request: next(letters)) as client:
        assert (await client.call_tool("twice")).text == "ab"


async def test_a_client_that_cannot_answer(server, connect):
    @server.tool
    async def muse(ctx: Context, careful: bool):
        if careful and not ctx.can("sample"):
            return "never mind"
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.sample("Muse."))

    async with connect(server) as client:
        assert (await client.call_tool("muse", {"careful": True})).text == "never mind"
        with pytest.raises(MCPError, match="supports sampling"):
            await client.call_tool("muse", {"careful": False})


async def test_a_faulty_callback_raises_at_the_call(server):
    @server.tool
    async def ask(ctx: Context, model: bool):
        await (ctx.sample("Well?") if model else ctx.confirm("Well?"))

    async with Client(server, on_sample=lambda r: None, on_elicit=lambda r: "no") as client:
        with pytest.raises(TypeError, match="on_sample must return"):
            await client.call_tool("ask", {"model": True})
        with pytest.raises(TypeError, match="on_elicit must return"):
            await client.call_tool("ask", {"model": False})


async def test_time_limits_stand_still_while_the_user_thinks(server, connect):
    @server.tool(timeout=0.25)
    async def ask(ctx: Context) -> bool:
        return await ctx.confirm("Sure?")

    async def think(request):
        await asyncio.sleep(0.4)
        return True

    async with connect(server, on_elicit=think) as client:
        assert (await client.call_tool("ask", timeout=0.3)).text == "true"


async def test_a_question_does_not_renew_the_time_limit():
    server = Server("test", timeout=0.1)

    @server.tool
    async def dawdle(ctx: Context):
        for _ in range(5):
            await asyncio.sleep(0.04)
            await ctx.confirm("Go on?")

    async with Client(server, on_elicit=lambda request: True) as client:
        assert "time limit of 0.1 s" in (await client.call_tool("dawdle")).text


def deleter(events, **options):
    server = Server("test", **options)

    @server.tool
    async def delete(ctx: Context, path: str):
        events.put_nowait("start")
        try:
            first = await ctx.confirm(f"Delete {path}?", key="first")
            return f"{first} {await ctx.confirm('Really?', key='second')}"
        finally:
            events.put_nowait("end")

    return server


def deletion(path="a", principal="ann", **round):
    caller = Caller(Identity(principal), {"elicitation": {}})
    return Call("tools/call", {"name": "delete", "arguments": {"path": path}}, caller, **round)


async def test_a_parked_tool_runs_once(connect):
    events = asyncio.Queue()
    async with connect(deleter(events), on_elicit=lambda request: True) as client:
        assert (await client.call_tool("delete", {"path": "a"})).text == "True True"
    assert [events.get_nowait() for _ in range(events.qsize())] == ["start", "end"]


async def test_state_is_bound_to_its_caller_and_request():
    for stateless in (False, True):
        async with deleter(asyncio.Queue(), stateless=stateless) as server:
            asked = await server(deletion())
            state, answers = asked.state, {"first": YES}
            tampered = state[:50] + ("A" if state[50:51] != "A" else "B") + state[51:]
            for call in [
                deletion("b", state=state, answers=answers),
                deletion(principal="bob", state=state, answers=answers),
                deletion(state=tampered, answers=answers),
                deletion(state="é", answers=answers),
            ]:
                with pytest.raises(MCPError, match="requestState"):
                    await server(call)
            again = await server(deletion(state=state, answers=answers))
            assert list(again.questions) == ["second"]


async def test_parked_state_is_used_once():
    async with deleter(asyncio.Queue()) as server:
        retry = deletion(state=(await server(deletion())).state, answers={"first": YES})
        await server(retry)
        with pytest.raises(MCPError, match="already used"):
            await server(retry)


@pytest.mark.parametrize("stateless", [False, True])
async def test_state_expires_and_the_tool_is_cleaned_up(stateless):
    events = asyncio.Queue()
    async with deleter(events, question_timeout=0.01, stateless=stateless) as server:
        asked = await server(deletion())
        assert [await events.get(), await events.get()] == ["start", "end"]
        await asyncio.sleep(0.02)
        with pytest.raises(MCPError, match="expired"):
            await server(deletion(state=asked.state, answers={"first": YES}))


async def test_parked_calls_are_capped_and_end_with_the_server():
    events = asyncio.Queue()
    async with deleter(events) as server:
        for _ in range(MAX_PARKED):
            assert isinstance(await server(deletion()), InputRequired)
        with pytest.raises(MCPError, match="which is the limit"):
            await server(deletion())
    assert events.qsize() == 2 * (MAX_PARKED + 1)


def taking_turns(*replicas):
    turns = list(replicas)

    async def balance(call):
        turns.append(turns.pop(0))
        return await turns[-1](call)

    return balance


async def test_replicas_with_one_secret_take_turns(connect):
    logs, asked = [asyncio.Queue(), asyncio.Queue()], []
    one, two = (deleter(events, stateless=True, secret=SECRET) for events in logs)

    def on_elicit(request):
        asked.append(request.message)
        return len(asked) == 1

    async with one, two, connect(taking_turns(one, two), on_elicit=on_elicit) as client:
        assert (await client.call_tool("delete", {"path": "a"})).text == "True False"
    assert asked == ["Delete a?", "Really?"]
    assert sorted(events.qsize() for events in logs) == [2, 4]


async def test_state_from_a_foreign_server_is_refused():
    one, two = (deleter(asyncio.Queue(), stateless=True, secret=SECRET + n) for n in "12")
    async with one, two, Client(taking_turns(one, two), on_elicit=lambda r: True) as client:
        with pytest.raises(MCPError, match="requestState"):
            await client.call_tool("delete", {"path": "a"})


async def test_a_replayed_answer_counts_only_for_the_question_that_was_shown():
    server, prices, asked = Server("test", stateless=True), iter([5, 9, 9]), []

    @server.tool
    async def buy(ctx: Context) -> bool:
        return await ctx.confirm(f"Pay {next(prices)}?", key="pay")

    def on_elicit(request):
        asked.append(request.message)
        return request.message == "Pay 5?"

    async with Client(server, protocol=NEW, on_elicit=on_elicit) as client:
        assert (await client.call_tool("buy")).text == "false"
    assert asked == ["Pay 5?", "Pay 9?"]


@pytest.mark.parametrize("options", [{"secret": "", "stateless": True}, {"secret": SECRET}])
def test_a_secret_that_would_protect_nothing_is_refused(options):
    with pytest.raises(ValueError, match="A secret needs"):
        Server("test", **options)


@pytest.mark.parametrize(
    "ask",
    [lambda ctx: ctx.confirm("Sure?"), lambda ctx: ctx.elicit_url("Pay", "https://a.example")],
)
async def test_a_question_that_is_not_awaited_is_no_consent(try_tool, caplog, ask):
    def erase(ctx: Context) -> str:
        return "erased" if ask(ctx) else "kept"

    _, result = await try_tool(erase)

    assert result.is_error
    assert "Await the question" in caplog.text


async def test_a_confirmation_can_be_a_task_of_its_own(server):
    @server.tool
    async def erase(ctx: Context) -> list[bool]:
        dropped = asyncio.create_task(ctx.confirm("Never mind?"))
        dropped.cancel()
        return [await asyncio.create_task(ctx.confirm("Sure?")), dropped.cancelled()]

    async with Client(server, on_elicit=lambda request: {}) as client:
        assert (await client.call_tool("erase")).text == "[true,true]"
