"""One user who reaches a shared server's limits keeps no other out."""

import asyncio

import pytest

from mcpyard import Client
from tests.support.programs import scripted
from tests.support.tokens import bearer, new_token
from tests.support.wire import Http, stateless, tool

ASKING = """
from mcpyard import Context, Server

server = Server("asking", auth={"anas-token": "ana", "bobs-token": "bob"})

@server.tool
async def muse(ctx: Context) -> str:
    return (await ctx.sample("Well?")).text
"""


async def test_a_full_queue_is_only_its_own_users(start_hub):
    hub = start_hub({"s": scripted({"shared": True, "maxCalls": 1, "callTimeout": 0.5})})
    async with hub.client() as ana, Client(hub.url, headers=bearer(new_token(hub, "bob"))) as bob:
        await bob.call_tool("s__pid")
        calls = [asyncio.create_task(ana.call_tool("s__hang")) for _ in range(80)]
        await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)

        assert (await bob.call_tool("s__pid")).text.isdigit()

        assert sum(not call.done() for call in calls) > 32
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)


@pytest.mark.slow
def test_unanswered_questions_make_room_for_another_users(start_server, tmp_path):
    (tmp_path / "asking.py").write_text(ASKING)
    url = start_server(tmp_path / "asking.py").url
    muse = stateless("tools/call", tool("muse"), capabilities={"sampling": {}})
    with Http(url, bearer("anas-token")) as ana, Http(url, bearer("bobs-token")) as bob:
        while "result" in (reply := ana.ask(muse)):
            pass
        assert "256 calls" in reply["error"]["message"]

        assert bob.ask(muse)["result"]["resultType"] == "input_required"
