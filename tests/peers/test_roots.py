"""A local client's roots reach published servers, in instances that no other client shares."""

import asyncio

import pytest

from tests.peers.driving import ready_hub, text_of, typescript_client
from tests.support import peers
from tests.support.programs import OLD, PATIENCE, entry, write_config


@pytest.fixture(scope="module")
def hub(tmp_path_factory, project):
    servers = {"all": entry(peers.everything()), "files": entry(peers.filesystem(project))}
    with ready_hub(tmp_path_factory, servers) as hub:
        yield hub


async def tool_names(client):
    return [tool.name for tool in await client.list_tools()]


async def test_the_tool_that_needs_roots_is_listed_only_for_a_client_that_has_some(hub, tmp_path):
    async with hub.client(protocol=OLD, roots=[tmp_path]) as client, client.watch() as changes:
        async with asyncio.timeout(PATIENCE / 2):
            while "all__get-roots-list" not in await tool_names(client):
                await anext(changes)
        assert tmp_path.as_uri() in (await client.call_tool("all__get-roots-list")).text

    async with hub.client(protocol=OLD) as client:
        assert "all__get-roots-list" not in await tool_names(client)


async def test_roots_open_a_folder_to_their_own_client_alone(hub, project, tmp_path):
    private = {"path": str(tmp_path / "private.txt")}
    (tmp_path / "private.txt").write_text("mine")

    async with hub.client(protocol=OLD, roots=[tmp_path]) as owner, hub.client() as other:
        # The server takes up the roots in its own time, and does not say when it has.
        async with asyncio.timeout(PATIENCE):
            while (read := await owner.call_tool("files__read_text_file", private)).is_error:
                await asyncio.sleep(0.1)
        refused = await other.call_tool("files__read_text_file", private)
        usual = await other.call_tool("files__list_allowed_directories")

    assert read.text == "mine"
    assert "Access denied" in refused.text
    assert str(project) in usual.text


def test_an_editor_on_stdio_passes_its_roots_by_name(tmp_path):
    config = write_config(tmp_path, {"all": entry(peers.everything())})
    roots = [{"uri": tmp_path.as_uri(), "name": "Workspace"}]

    seen = typescript_client(config, {"roots": ["call_tool", "all__get-roots-list", {}]}, roots)

    assert f"1. Workspace\n   URI: {tmp_path.as_uri()}" in text_of(seen["roots"])
