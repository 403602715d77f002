"""Servers written on both versions of the official Python SDK, behind the hub and directly."""

import asyncio
from contextlib import ExitStack

import pytest

from mcpyard import Client
from tests.peers.driving import FORM, MODEL_REPLY, PROGRAMS, python_client, ready_hub, text_of
from tests.support import peers
from tests.support.programs import NEW, OLD, Served, entry

REVISION_OF = {
    "sdk2-stdio": NEW,
    "sdk2-http": NEW,
    "sdk2-sse": OLD,
    "sdk1-stdio": OLD,
    "sdk1-http": OLD,
    "sdk1-sse": OLD,
}
ANSWERS = {"on_elicit": lambda _: FORM, "on_sample": lambda _: MODEL_REPLY}
GREETING = f"{FORM['name']}: {MODEL_REPLY}"


@pytest.fixture(scope="module")
def targets():
    """A command or a URL for each server."""
    with ExitStack() as stack:
        targets = {}
        for key in REVISION_OF:
            sdk, transport = key.split("-")
            command = [*peers.python_program(sdk), str(PROGRAMS / f"{sdk}_server.py"), transport]
            if transport == "stdio":
                targets[key] = command
            else:
                served = stack.enter_context(Served(command))
                targets[key] = served.url if transport == "http" else f"{served.origin}/sse"
        yield targets


@pytest.fixture(scope="module")
def hub(tmp_path_factory, targets):
    servers = {
        key: {"url": target} if isinstance(target, str) else entry(target)
        for key, target in targets.items()
    }
    with ready_hub(tmp_path_factory, servers) as hub:
        yield hub


async def use_tools(client, prefix):
    heard = []
    counted = await client.call_tool(f"{prefix}count", {"to": 2}, on_progress=heard.append)
    assert counted.structured_content == {"result": 2}
    assert [(report.progress, report.total) for report in heard] == [(1, 2), (2, 2)]

    assert (await client.call_tool(f"{prefix}greet")).text == GREETING
    assert (await client.get_prompt(f"{prefix}review", {"topic": "it"})).text == "Review it."

    hanging = asyncio.create_task(client.call_tool(f"{prefix}hang"))
    await client.call_tool(f"{prefix}until", {"hang_has": "begun"})
    hanging.cancel()
    ended = await client.call_tool(f"{prefix}until", {"hang_has": "ended"})
    assert ended.text == "cancelled"


@pytest.mark.parametrize("key", REVISION_OF)
async def test_our_client_uses_them_directly(key, targets):
    async with Client(targets[key], **ANSWERS) as client:
        assert client.protocol == REVISION_OF[key]
        await use_tools(client, "")
        (template,) = await client.list_resource_templates()
        assert (await client.read_resource(template.uri_template.format(word="hey"))).text == "HEY"


@pytest.mark.parametrize("key", REVISION_OF)
def test_the_hub_finds_their_transport_and_revision(key, hub):
    assert hub.wait_for(rf"{key}: ready \(.*MCP (\S+)\)")[1] == REVISION_OF[key]


@pytest.mark.parametrize("revision", [NEW, OLD])
@pytest.mark.parametrize("key", REVISION_OF)
async def test_our_client_uses_them_through_the_hub(key, revision, hub):
    async with hub.client(protocol=revision, **ANSWERS) as client:
        await use_tools(client, f"{key}__")


async def test_templates_that_several_of_them_claim_can_all_be_read(hub):
    async with hub.client() as client:
        templates = {template.uri_template for template in await client.list_resource_templates()}
        read = [await client.read_resource(uri.format(word="hey")) for uri in templates]

    assert [result.text for result in read] == ["HEY"] * len(REVISION_OF)


@pytest.mark.parametrize("way", ["auto", "sse"], ids=["mcp-2-new", "mcp-1-sse"])
def test_an_official_client_of_either_era_answers_servers_of_both(way, hub):
    seen = python_client(hub, way, {key: ["call_tool", f"{key}__greet", {}] for key in REVISION_OF})

    for key in REVISION_OF:
        assert text_of(seen[key]) == GREETING
        form, sample = seen[key]["questions"]
        assert form["message"] == "Who is there?"
        assert sample["messages"][0]["content"]["text"] == f"Greet {FORM['name']}."
