"""Stopping a server: what it waits for, and what cannot keep it alive."""

import asyncio
import sys
import threading

import pytest

from mcpyard import Client, Server
from tests.support.programs import NEW, OLD, Served, kitchen, kitchen_command
from tests.support.wire import Http, Pipe, stateless, text_of, tool

BLOCKING = """
import asyncio, sys, time
from mcpyard import Context, Server

server = Server("blocking")

def block(ctx):
    ctx.progress(0)
    time.sleep(600)

@server.tool
def plain(ctx: Context):
    block(ctx)

@server.tool
async def delegating(ctx: Context):
    await asyncio.to_thread(block, ctx)

server.run()
"""
SAMPLED = {"role": "assistant", "model": "m", "content": {"type": "text", "text": "Hm."}}


def blocking_calls():
    names = "plain", "delegating"
    return [stateless("tools/call", tool(name), meta={"progressToken": name}) for name in names]


@pytest.fixture
def blocking(tmp_path):
    (tmp_path / "blocking.py").write_text(BLOCKING)
    return tmp_path / "blocking.py"


def test_a_blocked_thread_does_not_outlast_the_end_of_input(blocking):
    with Pipe([sys.executable, blocking]) as pipe:
        for call in blocking_calls():
            pipe.send(call)
            assert pipe.receive()["method"] == "notifications/progress"
        pipe.process.stdin.close()
        pipe.process.terminate()
        assert "shut down" in pipe.receive()["error"]["message"]
    assert pipe.process.returncode == 0


def test_nor_a_signal_on_http(blocking):
    with Served.file(blocking) as served, Http(served.url) as http:
        for call in blocking_calls():
            assert http.post(call).next()["method"] == "notifications/progress"
    assert served.process.returncode == 0


async def test_functions_that_timed_out_keep_no_others_from_a_thread():
    server, released = Server("stuck"), threading.Event()
    server.tool(lambda: released.wait(), name="block", timeout=0.3)
    server.tool(lambda: "done", name="quick")
    async with Client(server) as client:
        try:
            results = await asyncio.gather(*(client.call_tool("block") for _ in range(70)))
            assert all("time limit" in result.text for result in results)
            assert (await client.call_tool("quick", timeout=5)).text == "done"
        finally:
            released.set()


def answer_during_shutdown(process, ask, name):
    def muse(**more):
        return ask(stateless("tools/call", tool(name) | more, capabilities={"sampling": {}}))

    asked = muse()["result"]
    process.terminate()
    while "error" not in (refused := ask(stateless("tools/list"))):
        pass
    assert "shutting down" in refused["error"]["message"]
    answers = dict.fromkeys(asked["inputRequests"], SAMPLED)
    assert text_of(muse(inputResponses=answers, requestState=asked["requestState"])) == "Hm."
    assert process.wait(60) == 0


def test_a_call_that_awaits_an_answer_may_finish_on_stdio():
    with Pipe(kitchen_command()) as pipe:
        answer_during_shutdown(pipe.process, pipe.ask, "muse")


@pytest.mark.parametrize("era", [OLD, NEW])
def test_and_behind_the_hub(start_hub, era):
    hub = start_hub({"k": kitchen(protocol=era)})
    with Http(hub.url) as http:
        answer_during_shutdown(hub.process, http.ask, "k__muse")
