"""`Hub` inside another program."""

import asyncio
import json
import os
import socket
from contextlib import asynccontextmanager

import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

from mcpyard import Client, ConfigError, Hub, MCPError
from tests.support.programs import NEW, OLD, kitchen, mcpyard, scripted, write_config


def audited(home):
    done = mcpyard(
        "audit", "--json", "--kind", "tool", env=os.environ | {"MCPYARD_HOME": str(home)}
    )
    return sorted((r["name"], r["outcome"]) for r in map(json.loads, done.stdout.splitlines()))


@asynccontextmanager
async def hosted(app):
    with socket.create_server(("127.0.0.1", 0)) as listening:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None))
        serving = asyncio.create_task(server.serve([listening]))
        try:
            yield f"http://127.0.0.1:{listening.getsockname()[1]}"
        finally:
            server.should_exit = True
            await serving


async def test_two_hubs_have_each_their_own_variables_rules_and_audit_log(
    tmp_path, home, monkeypatch
):
    monkeypatch.setenv("MCPYARD_DATABASE_URL", "postgresql://127.0.0.1:9/of-the-user")
    first, second = tmp_path / "first", tmp_path / "second"
    for folder in (home, first, second):
        folder.mkdir()
        (folder / ".env").write_text(f"WHERE={folder.name}\n")
    server = scripted(tools=[{"name": "own", "inputSchema": {"type": "object"}}])
    server["args"][-1] = server["args"][-1].replace("own", "${WHERE}")
    servers, rule = {"s": server}, {"match": "s__pid", "action": "deny"}

    async with (
        Hub({"mcpServers": servers}, home=first) as one,
        Hub(write_config(tmp_path, servers, policy=[rule]), home=str(second)) as two,
        Client(one) as a,
        Client(two, protocol=OLD) as b,
    ):
        assert not (await a.call_tool("s__first")).is_error
        assert not (await b.call_tool("s__second")).is_error
        pid = int((await a.call_tool("s__pid")).text)
        assert "is denied" in (await b.call_tool("s__pid")).text
        assert one.token != two.token

    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
    monkeypatch.delenv("MCPYARD_DATABASE_URL")
    assert audited(first) == [("s__first", "ok"), ("s__pid", "ok")]
    assert audited(second) == [("s__pid", "refused"), ("s__second", "ok")]
    assert [path.name for path in home.iterdir()] == [".env"]


@pytest.mark.parametrize("is_mounted", [False, True])
async def test_its_application_wants_its_token_and_serves_every_path(is_mounted, home):
    hub = Hub({"mcpServers": {"k": kitchen()}, "bundles": {"few": {"include": ["k__echo"]}}})
    app, prefix = hub.asgi(), ""
    if is_mounted:
        prefix = "/hub"
        app = Starlette(routes=[Mount(prefix, app)], lifespan=app.lifespan)
    headers = {"Authorization": f"Bearer {hub.token}"}

    async with hosted(app) as origin:
        with pytest.raises(MCPError, match="401"):
            await Client(f"{origin}{prefix}/mcp").__aenter__()
        for path, protocol in [("/mcp", NEW), ("/mcp", OLD), ("/sse", "2024-11-05")]:
            url = origin + prefix + path
            async with Client(url, headers=headers, protocol=protocol) as client:
                assert (await client.call_tool("k__echo", {"text": "hi"})).text == "hi"
        async with Client(f"{origin}{prefix}/mcp/few", headers=headers) as client:
            assert [tool.name for tool in await client.list_tools()] == ["k__echo"]
    assert audited(home) == [("k__echo", "ok")] * 3


async def test_it_outlives_a_client_only_if_it_was_opened_itself():
    async def pid(hub):
        async with Client(hub) as client:
            return (await client.call_tool("s__pid")).text

    async with Hub({"mcpServers": {"s": scripted()}}) as hub:
        assert await pid(hub) == await pid(hub)
    assert len({await pid(hub), await pid(hub)}) == 2


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ("absent.json", "absent.json"),
        ({"policy": [{"match": "*", "action": "maybe"}]}, "action"),
        ({"mcpServers": {"s": {"command": print}}}, "only what JSON can"),
    ],
)
def test_a_bad_configuration_is_refused_at_once(config, said):
    with pytest.raises(ConfigError, match=said):
        Hub(config)
