import asyncio
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from mcpyard import Client, ConnectionFailed
from tests.support.programs import NEW, OLD, PATIENCE, Served

HOSTED = Path(__file__).with_name("hosted.py")


@pytest.mark.parametrize("host", ["fastapi", "starlette", "alone"])
async def test_a_server_in_a_web_application_from_start_to_stop(host):
    with Served([sys.executable, HOSTED, host]) as served:
        base = served.origin + ("" if host == "alone" else "/tools")
        async with Client(f"{base}/mcp", headers={"Host": "mcp.example.com"}) as client:
            assert len(await client.list_tools()) == 2
        with pytest.raises(ConnectionFailed, match=r"403.*Host .* is not allowed"):
            await Client(f"{base}/mcp", headers={"Host": "other.example.com"}).__aenter__()

        async with AsyncExitStack() as stack:
            calls = []
            ways = [("/mcp", NEW, "ann"), ("/mcp", OLD, "bob"), ("/sse", OLD, "")]
            clients = []
            for path, protocol, user in ways:
                options = {"headers": {"X-User": user}, "on_elicit": lambda request: True}
                client = Client(base + path, protocol=protocol, **options)
                clients.append(await stack.enter_async_context(client))
                principal = user if user and host != "alone" else "anonymous"
                assert (await client.call_tool("who")).text == f"{principal} state True"
                await stack.enter_async_context(client.watch())

            for client in clients:
                begun = asyncio.Event()
                call = client.call_tool("slow", on_progress=lambda step, begun=begun: begun.set())
                calls.append(asyncio.create_task(call))
                await begun.wait()
            served.process.terminate()
            assert [result.text for result in await asyncio.gather(*calls)] == ["finished"] * 3
            await asyncio.to_thread(served.process.wait, PATIENCE)
    ended = [] if host == "starlette" else ["lifespan ended"]
    assert sorted(served.output.splitlines()[1:]) == ["lifespan began", *ended]
