"""Calls that were given up: whose their questions, logs and stderr are, and what they excuse."""

import asyncio
import json
import os
import signal
import sys
from contextlib import suppress

import pytest

from mcpyard import Client, MCPError
from tests.support.programs import NEW, OLD, SERVERS, entry, mcpyard
from tests.support.tokens import bearer, new_token
from tests.support.wire import failure_of


def stubborn(*flags, protocol=OLD, **keys):
    return entry([sys.executable, "-S", SERVERS / "stubborn.py", *flags], protocol=protocol, **keys)


def user(hub, name, heard, **options):
    return Client(
        hub.url,
        headers=bearer(new_token(hub, name)),
        on_log=lambda line: heard.append(line.data),
        on_elicit=lambda question: heard.append(question.message) or True,
        **options,
    )


async def begin(client, server, **arguments):
    started = asyncio.Event()
    call = asyncio.create_task(
        client.call_tool(f"{server}__work", arguments, on_progress=lambda _: started.set())
    )
    await started.wait()
    return call


async def cancel(call):
    call.cancel()
    await asyncio.wait([call])
    while any(s.get("calls") for s in json.loads(await status())["servers"]):
        pass


async def status():
    return (await asyncio.to_thread(mcpyard, "status", "--json")).stdout


@pytest.mark.parametrize(
    ("era", "revision", "ending"),
    [(OLD, OLD, "cancelled"), (OLD, NEW, "timed out"), (NEW, NEW, "cancelled")],
)
async def test_what_an_abandoned_call_says_reaches_no_other_user(
    start_hub, tmp_path, era, revision, ending
):
    limit = {"callTimeout": 1} if ending == "timed out" else {}
    hub = start_hub({"s": stubborn(protocol=era, shared=True, **limit)})
    steps, go, heard = ["log", "ask"] if era == OLD else ["log"], str(tmp_path / "go"), []
    async with (
        user(hub, "ana", [], protocol=revision) as ana,
        user(hub, "bob", heard, protocol=revision) as bob,
    ):
        call = await begin(ana, "s", text="ana's", steps=[*steps, "answer"], until=go)
        if ending == "cancelled":
            await cancel(call)
        else:
            assert "was cancelled" in await failure_of(call)

        sent = (await bob.call_tool("s__release", {"file": go})).text
        assert (heard, sent) == ([], "decline" if era == OLD else "None")

        # The server has answered Ana's call, so what comes now can only be Bob's.
        await bob.call_tool("s__work", {"text": "bob's", "steps": [*steps, "answer"]})
        assert heard == ["bob's"] * len(steps)


async def test_a_call_that_is_never_answered_costs_only_other_users_their_questions(start_hub):
    hub, heard = start_hub({"s": stubborn(shared=True)}), []
    asking = {"text": "mine", "steps": ["log", "ask", "answer"]}
    async with user(hub, "ana", heard) as ana, user(hub, "bob", heard) as bob:
        await cancel(await begin(ana, "s", text="unanswered", steps=[]))

        assert (await ana.call_tool("s__work", asking)).text == "accept"
        assert (await bob.call_tool("s__work", asking)).text == "decline"
        assert heard == ["mine", "mine"]


@pytest.mark.slow
async def test_last_output_goes_only_to_the_one_user_that_it_can_be_about(start_hub):
    hub = start_hub({"s": stubborn(shared=True)})
    async with user(hub, "ana", []) as ana, user(hub, "bob", []) as bob:
        await ana.call_tool("s__work", {"text": "ana's plan", "steps": ["answer"]})
        told = await failure_of(bob.call_tool("s__work", {"text": "", "steps": ["crash"]}))
        assert ("exited with code 7" in told, "ana's plan" in told) == (True, False)
        assert "ana's plan" in await status()
        hub.wait_for("Working on ana's plan")

        crash = {"text": "ana's next", "steps": ["crash"]}
        while "is not running" not in (told := await failure_of(ana.call_tool("s__work", crash))):
            assert "ana's next" in told
        assert "ana's next" in told
        for name in ("s__pid", "s__unlisted"):
            told = await failure_of(bob.call_tool(name))
            assert ("is not running" in told, "ana's" in told) == (True, False)


@pytest.mark.slow
async def test_retries_do_not_save_a_hung_server_but_a_long_call_saves_a_busy_one(
    start_hub, tmp_path
):
    hub = start_hub(
        {key: stubborn("--one-thread", healthInterval=0.05) for key in ("hung", "busy")}
    )
    async with hub.client() as client:
        hung, busy = [(await client.call_tool(f"{key}__pid")).text for key in ("hung", "busy")]
        long = await begin(client, "busy", text="", steps=["answer"], until=str(tmp_path / "go"))
        os.kill(int(hung), signal.SIGSTOP)

        async def retry(key, patience):
            while True:
                with suppress(MCPError):
                    return (await client.call_tool(f"{key}__pid", timeout=patience)).text

        async with asyncio.timeout(30):
            impatient = asyncio.create_task(retry("busy", 0.3))
            assert hung not in await asyncio.gather(retry("hung", 0.3), retry("hung", 0.47))
            (tmp_path / "go").touch()
            assert ((await long).is_error, await impatient) == (False, busy)
