"""What the audit log adds to a hub's CPU per call, in all its threads, and what a kill loses.

Two hubs, with and without it, take turns. With MCPYARD_DATABASE_URL they use PostgreSQL, whose own
CPU is not counted.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from statistics import median

from contestants import Running
from jobs import echo
from load import HttpClient
from measuring import Effort, take_turns
from programs import AUTHORIZATION, RAW_ECHO, entry, hub

SERVERS = {"echo": entry(RAW_ECHO, prefix="")}


@asynccontextmanager
async def started(home=None, **settings):
    launched = time.perf_counter()
    with hub(SERVERS, home, **settings) as (process, url):
        client = HttpClient("modern", url, [AUTHORIZATION])
        yield process, Running(process.pid, launched, client)
        await client.close()


async def lost_to_a_kill():
    """Milliseconds between the end of the last call on record and the kill, under load."""
    with tempfile.TemporaryDirectory() as home:
        async with started(home) as (process, running):
            await echo(running.client)
            load = asyncio.create_task(running.turn(echo, 32, 60))
            await asyncio.sleep(1 + random.random())
            process.kill()
            killed = time.time()
            with suppress(OSError, EOFError):
                await load
        command = [sys.executable, "-m", "mcpyard", "audit", "--json", "--limit=1"]
        last = json.loads(subprocess.check_output(command, env=os.environ | {"MCPYARD_HOME": home}))
    return (killed - datetime.fromisoformat(last["time"]).timestamp()) * 1e3 - last["durationMs"]


async def run(effort, strict):
    print("| Callers | Without, µs | With, µs | Added, µs | p50, ms |\n|--:|--:|--:|--:|--:|")
    async with (
        started(audit={"enabled": False}) as (_, without),
        started(audit={"strict": strict}) as (_, with_it),
    ):
        for callers in (1, 32):
            off, on = await take_turns([(without, echo), (with_it, echo)], callers, effort)
            costs = f"{off.cpu_us:.0f} | {on.cpu_us:.0f} | {on.cpu_us - off.cpu_us:.1f}"
            print(f"| {callers} | {costs} | {on.p50_ms:.2f} |", flush=True)
    losses = [await lost_to_a_kill() for _ in range(effort.rounds)]
    print(f"\nLost to SIGKILL: the last {median(losses):.0f} ms, and at most {max(losses):.0f} ms.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=1, help="of each turn")
    parser.add_argument("--strict", action="store_true")
    options = parser.parse_args()
    asyncio.run(run(Effort(options.rounds, options.seconds), options.strict))


if __name__ == "__main__":
    main()
