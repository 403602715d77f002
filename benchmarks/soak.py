"""Many clients of both eras call through one hub while its servers are killed at random.

It fails unless every call gets exactly one answer, its own, and the hub ends with the descriptors
and processes that it began with, and within a tenth of the memory.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from load import HttpClient, LoadError, memory_mb, sse_data
from programs import AUTHORIZATION, RAW_ECHO, SERVERS, children_of, entry, hub

OURS = [sys.executable, str(SERVERS / "echo_ours.py")]
# All clients share each process, so that a crossed answer or a kill would concern them all.
UPSTREAMS = {
    "raw": entry(RAW_ECHO, isolation="project"),
    "raw2": entry([*RAW_ECHO, "--banner"], isolation="project"),
    "old": entry(OURS, protocol="2025-11-25", isolation="project"),
    "new": entry(OURS, isolation="project"),
}
EXPECTED_ERRORS = ("was ended by signal", "is not running")
CALL_SECONDS = 60
WARMING_CALLS = 15_000  # Enough to fill the hub's capture, and all else that is bounded.


class CountingClient(HttpClient):
    """Fails unless a reply holds exactly one response."""

    async def read_body(self, reader, headers):
        body = await super().read_body(reader, headers)
        streamed = headers.get("content-type") == "text/event-stream"
        if streamed and sum("method" not in json.loads(data) for data in sse_data(body)) != 1:
            raise LoadError(f"not exactly one response in {body[:300]!r}")
        return body


async def call(client, key, text):
    """Says how it ended. Every client counts its ids from 1, so that they collide."""
    try:
        params = {"name": f"{key}__echo", "arguments": {"text": text}}
        async with asyncio.timeout(CALL_SECONDS):
            result = await client.request("tools/call", params)
    except TimeoutError:
        return "unanswered"
    except LoadError as error:
        own = f"'{key} " in str(error) and any(words in str(error) for words in EXPECTED_ERRORS)
        return "failed by a kill" if own else f"wrong: {error}"
    return "echoed" if [block["text"] for block in result["content"]] == [text] else "crossed"


async def drive(url, clients, calls, pace):
    outcomes, numbers, began = Counter(), iter(range(calls)), time.monotonic()

    async def work(index):
        client = CountingClient(("legacy", "modern")[index % 2], url, [AUTHORIZATION])
        choose = random.Random(index).choice
        await client.handshake()
        for number in numbers:
            await asyncio.sleep(began + number / pace - time.monotonic())
            outcomes[await call(client, choose(list(UPSTREAMS)), f"{index}-{number}")] += 1
            if number % 5000 == 0:
                print(f"{number} of {calls} calls", file=sys.stderr)
        await client.close()

    await asyncio.gather(*map(work, range(clients)))
    return outcomes


async def kill_at_random(pid, kills):
    chance = random.Random(0)
    while True:
        await asyncio.sleep(chance.uniform(1, 4))
        with suppress(OSError, IndexError):
            servers = [
                c for c in children_of(pid) if b"echo_" in Path(f"/proc/{c}/cmdline").read_bytes()
            ]
            os.kill(chance.choice(servers), signal.SIGKILL)
            kills.append(time.monotonic())


async def at_rest(pid, url):
    """The hub's holdings, once every server is back and the clients have gone."""
    client, deadline = HttpClient("modern", url, [AUTHORIZATION]), time.monotonic() + 120
    for key in UPSTREAMS:
        while await call(client, key, "ready?") != "echoed" and time.monotonic() < deadline:
            await asyncio.sleep(0.5)
    await client.close()
    await asyncio.sleep(1)
    descriptors = len(os.listdir(f"/proc/{pid}/fd"))
    return {"MB": memory_mb(pid), "descriptors": descriptors, "processes": len(children_of(pid))}


async def soak(pid, url, options):
    await at_rest(pid, url)
    await drive(url, options.clients, WARMING_CALLS, options.pace)
    before, kills = await at_rest(pid, url), []
    killer = asyncio.create_task(kill_at_random(pid, kills))
    outcomes = await drive(url, options.clients, options.calls, options.pace)
    killer.cancel()
    after = await at_rest(pid, url)
    print(
        json.dumps(
            {"kills": len(kills), "outcomes": outcomes, "before": before, "after": after}, indent=2
        )
    )
    answered = outcomes["echoed"] + outcomes["failed by a kill"]
    steady = after["MB"] <= 1.1 * before["MB"] and after | {"MB": 0} == before | {"MB": 0}
    return answered == options.calls and steady and bool(kills)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--pace", type=float, default=2000, help="calls a second, at most")
    options = parser.parse_args()
    with hub(UPSTREAMS) as (process, url):
        return int(not asyncio.run(asyncio.wait_for(soak(process.pid, url, options), 900)))


if __name__ == "__main__":
    raise SystemExit(main())
