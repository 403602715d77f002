"""A published server, fetched by npx, all the way through the registry."""

import json

import pytest

from mcpyard import MCPError
from tests.support import peers
from tests.support.programs import TOKEN, mcpyard
from tests.support.registry import Api, package, path_of, server_json

FILESYSTEM = package(
    "@modelcontextprotocol/server-filesystem",
    version="2026.8.31",
    packageArguments=[{"type": "positional", "valueHint": "folder", "isRequired": True}],
)


@pytest.fixture
def hub(start_hub, tmp_path, monkeypatch):
    (tmp_path / "note.txt").write_text("Found me.")
    monkeypatch.setenv("MCPYARD_TOKEN", TOKEN)
    return start_hub({}, env={"PATH": peers.node_environment()["PATH"]})


async def test_by_http(hub, tmp_path):
    api = Api(hub)
    api.publish(server_json("files", packages=[FILESYSTEM]))
    assert api.listed("search=file") == ["files@1.0.0"]
    api.enable("files", values={"folder": str(tmp_path)})

    async with hub.client() as client:
        read = await client.call_tool("files__read_text_file", {"path": f"{tmp_path}/note.txt"})
        assert read.text == "Found me."
        api.ok("DELETE", path_of("files", "versions", "1.0.0"))
        with pytest.raises(MCPError, match="Unknown tool"):
            await client.call_tool("files__list_allowed_directories")


def test_from_the_command_line(hub, tmp_path):
    (tmp_path / "server.json").write_text(json.dumps(server_json("files", packages=[FILESYSTEM])))
    mcpyard("registry", "publish", cwd=tmp_path)
    assert "com.example/files@1.0.0" in mcpyard("registry", "list", "files").stdout
    mcpyard("registry", "enable", "com.example/files", "--set", f"folder={tmp_path}", "--yes")

    assert (
        mcpyard("call", "files__read_text_file", f"path={tmp_path}/note.txt").stdout
        == "Found me.\n"
    )
    mcpyard("registry", "delete", "com.example/files")
    assert "files__" not in mcpyard("list").stdout
