"""All that the published everything server offers, as our client gets it through the hub."""

import asyncio
import gzip

import pytest

from mcpyard import Client, MCPError, types
from tests.peers.driving import FORM, MODEL_REPLY, PROGRAMS, ready_hub
from tests.support import peers
from tests.support.programs import NEW, OLD, PATIENCE, Served, entry

UPSTREAMS = ["stdio", "http", "sse"]
PAGE = "https://example.com/consent"


def on_loopback(transport):
    node, program, _ = peers.everything()
    return Served([node, "--require", PROGRAMS / "on_loopback.cjs", program, transport])


@pytest.fixture(scope="module")
def urls():
    with on_loopback("streamableHttp") as http, on_loopback("sse") as sse:
        yield {"http": http.url, "sse": f"{sse.origin}/sse"}


@pytest.fixture(scope="module", params=UPSTREAMS)
def hub(request, tmp_path_factory, urls):
    """No entry states a type, so the hub has to detect it."""
    way = request.param
    server = entry(peers.everything()) if way == "stdio" else {"url": urls[way]}
    with ready_hub(tmp_path_factory, {"all": server}) as hub:
        yield hub


@pytest.fixture(params=[NEW, OLD])
def connect(request, hub):
    return lambda **options: hub.client(protocol=request.param, **options)


def recording(asked, reply):
    def answer(question):
        asked.append(question)
        return reply

    return answer


async def test_its_definitions_and_instructions_arrive_whole(hub):
    answers = {"on_elicit": recording([], None), "on_sample": recording([], "")}
    async with Client(peers.everything(), **answers) as direct, hub.client(**answers) as client:
        originals = (await direct.request("tools/list"))["tools"]
        offered = {tool["name"]: tool for tool in (await client.request("tools/list"))["tools"]}

        assert "trigger-sampling-request" in [tool["name"] for tool in originals]
        renamed = [tool | {"name": f"all__{tool['name']}"} for tool in originals]
        assert offered == {tool["name"]: tool for tool in renamed}
        assert await client.list_resource_templates() == await direct.list_resource_templates()
        assert direct.instructions.strip() in client.instructions


async def test_each_caller_hears_its_own_progress(connect):
    async def reports(steps):
        heard = []
        async with connect() as client:
            arguments = {"duration": 0.4, "steps": steps}
            await client.call_tool(
                "all__trigger-long-running-operation", arguments, on_progress=heard.append
            )
        return [(report.progress, report.total) for report in heard]

    assert await asyncio.gather(reports(2), reports(3)) == [
        [(1, 2), (2, 2)],
        [(1, 3), (2, 3), (3, 3)],
    ]


async def test_a_form_is_filled_in(connect):
    asked = []
    async with connect(on_elicit=recording(asked, FORM)) as client:
        result = await client.call_tool("all__trigger-elicitation-request")

    assert [question.requested_schema["required"] for question in asked] == [["name"]]
    assert f"Name: {FORM['name']}" in result.text


async def test_a_client_that_cannot_show_a_form_is_not_offered_the_tool_that_needs_one(connect):
    async with connect() as client:
        names = [tool.name for tool in await client.list_tools()]

    assert ("all__echo" in names, "all__trigger-elicitation-request" in names) == (True, False)


async def test_questions_that_are_open_together_reach_their_own_callers(connect):
    first_is_asked, second_is_done = asyncio.Event(), asyncio.Event()

    async def slowly(question):
        first_is_asked.set()
        await second_is_done.wait()
        return f"slow reply to {question.messages[0].text}"

    async def sample(prompt, on_sample):
        async with connect(on_sample=on_sample) as client:
            return (
                await client.call_tool("all__trigger-sampling-request", {"prompt": prompt})
            ).text

    first = asyncio.create_task(sample("one", slowly))
    await asyncio.wait_for(first_is_asked.wait(), PATIENCE)
    second = await sample("two", lambda question: f"quick reply to {question.messages[0].text}")
    second_is_done.set()

    assert "slow reply to Resource trigger-sampling-request context: one" in await first
    assert "quick reply to Resource trigger-sampling-request context: two" in second


@pytest.mark.parametrize(("agreed", "outcome"), [(True, "completed"), (False, "declined")])
async def test_a_page_is_offered(connect, agreed, outcome):
    asked = []
    async with connect(on_elicit=recording(asked, agreed)) as client:
        result = await client.call_tool("all__trigger-url-elicitation", {"url": PAGE})

    assert [(question.mode, question.url) for question in asked] == [("url", PAGE)]
    assert f"User {outcome}" in result.text


async def test_a_page_that_is_demanded_by_an_error_becomes_a_question(connect):
    asked = []
    async with connect(on_elicit=recording(asked, True)) as client:
        arguments = {"url": PAGE, "errorPath": True}
        result = await client.call_tool("all__trigger-url-elicitation", arguments)

    assert [question.url for question in asked] == ["https://modelcontextprotocol.io", PAGE]
    assert "User completed" in result.text


async def test_images_and_annotations_survive(connect):
    async with connect() as client:
        arguments = {"messageType": "error", "includeImage": True}
        text, image = (await client.call_tool("all__get-annotated-message", arguments)).content

    assert text.annotations == {"priority": 1, "audience": ["user", "assistant"]}
    assert image.data.startswith(b"\x89PNG")


async def test_links_can_be_followed(connect):
    async with connect() as client:
        result = await client.call_tool("all__get-resource-links", {"count": 2})
        links = [block for block in result.content if isinstance(block, types.ResourceLink)]
        blob, text = [(await client.read_resource(link.uri)).contents[0] for link in links]

    assert blob.blob.startswith(b"Resource 1:")
    assert text.text.startswith("Resource 2:")


async def test_a_resource_that_a_tool_makes_is_announced_listed_and_read(connect):
    async with connect() as client, client.watch() as changes:
        arguments = {"name": f"{client.protocol}.gz", "data": "data:text/plain,squeeze"}
        (link,) = (await client.call_tool("all__gzip-file-as-resource", arguments)).content
        read = await client.read_resource(link.uri)
        change = await asyncio.wait_for(anext(changes), PATIENCE)
        listed = await client.list_resources()

    assert gzip.decompress(read.contents[0].blob) == b"squeeze"
    assert change.kind == "resources"
    assert link.uri in [resource.uri for resource in listed]


async def test_an_unknown_resource_is_named_in_the_error(connect):
    async with connect() as client:
        with pytest.raises(MCPError, match="demo://resource/nowhere"):
            await client.read_resource("demo://resource/nowhere")


async def test_a_prompt_embeds_a_resource(connect):
    async with connect() as client:
        arguments = {"resourceType": "Text", "resourceId": 3}
        prompt = await client.get_prompt("all__resource-prompt", arguments)

    assert prompt.messages[-1].content.resource.uri == "demo://resource/dynamic/text/3"


async def test_prompts_and_templates_are_completed(connect):
    async with connect() as client:
        chosen = {"department": "Sales"}
        names = await client.complete("all__completable-prompt", "name", "E", others=chosen)
        ids = await client.complete("demo://resource/dynamic/text/{resourceId}", "resourceId", "5")

    assert (names.values, ids.values) == (["Eve"], ["5"])


async def test_a_subscription_outlasts_another_clients_to_the_same_resource(connect):
    uri = "demo://resource/dynamic/text/1"
    async with connect() as client, client.watch(uri) as changes:
        async with connect() as other, other.watch(uri):
            pass
        await client.call_tool("all__toggle-subscriber-updates")
        change = await asyncio.wait_for(anext(changes), PATIENCE)
        await client.call_tool("all__toggle-subscriber-updates")

    assert (change.kind, change.uri) == ("resource", uri)


async def test_its_log_is_heard(connect):
    heard = asyncio.Queue()
    async with connect(on_log=heard.put_nowait, log_level="debug") as client:
        await client.call_tool("all__toggle-simulated-logging")
        async with asyncio.timeout(PATIENCE):
            while "level" not in (message := await heard.get()).data:
                pass
        await client.call_tool("all__toggle-simulated-logging")

    assert message.data.lower().startswith(message.level)


async def test_its_task_only_tool_is_called_like_any_other_and_asks_its_own_caller(hub):
    """The question names its task, so an older call that is still open must not get it."""
    strays, under_way = [], asyncio.Event()

    async def research(protocol, meaning):
        async with hub.client(protocol=protocol, on_elicit=lambda _: meaning) as client:
            arguments = {"topic": "python", "ambiguous": True}
            return (await client.call_tool("all__simulate-research-query", arguments)).text

    async with hub.client(on_elicit=recording(strays, None)) as bystander:
        older = asyncio.create_task(
            bystander.call_tool(
                "all__trigger-long-running-operation",
                {"duration": 4, "steps": 20},
                on_progress=lambda _: under_way.set(),
            )
        )
        await asyncio.wait_for(under_way.wait(), PATIENCE)
        new, old = await asyncio.gather(
            research(NEW, {"interpretation": "snake"}), research(OLD, {"interpretation": "comedy"})
        )
        await older

    assert strays == []
    assert new.startswith("# Research Report: python (snake)")
    assert old.startswith("# Research Report: python (comedy)")


@pytest.mark.parametrize("way", UPSTREAMS)
async def test_our_client_uses_it_without_a_hub(way, urls, tmp_path):
    async with Client(
        urls.get(way) or peers.everything(),
        on_elicit=lambda _: FORM,
        on_sample=lambda _: MODEL_REPLY,
        roots=[tmp_path],
    ) as client:
        assert client.protocol == OLD
        assert client.server_info["name"] == "mcp-servers/everything"
        assert FORM["name"] in (await client.call_tool("trigger-elicitation-request")).text
        sampled = await client.call_tool("trigger-sampling-request", {"prompt": "Well?"})
        assert MODEL_REPLY in sampled.text
        assert tmp_path.as_uri() in (await client.call_tool("get-roots-list")).text


async def test_our_client_calls_the_task_only_tool_without_listing_first():
    async with Client(peers.everything()) as client:
        result = await client.call_tool("simulate-research-query", {"topic": "yards"})

    assert result.text.startswith("# Research Report: yards")
