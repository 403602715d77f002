"""The longest that a small call waits while another caller or server is at its worst.

Each case has a hub of its own. It fails if a wait is over 0.3 s, or if the hub's memory does not
come back to within 15 MB of where it began.
"""

import argparse
import asyncio
import json
import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from load import HttpClient, LoadError, memory_mb
from programs import AUTHORIZATION, ENVIRONMENT, RAW_ECHO, SERVERS, TOKEN, entry, hub
from report import table

LONGEST_WAIT = 0.3
MOST_GROWTH_MB = 15
_PAUSE_SECONDS = 0.005
_CASE_SECONDS = 5
_UPSTREAMS = {
    "echo": entry(RAW_ECHO),
    # Its clients leave without ending their sessions, and would each hold a process.
    "heavy": entry(
        [sys.executable, str(SERVERS / "heavy.py")], healthInterval=1, isolation="project"
    ),
}
_POLICY = [{"match": "heavy__take", "when": {"stage": {"oneOf": ["live"]}}, "action": "deny"}]


async def call(url, tool, arguments, era="modern"):
    client = HttpClient(era, url, [AUTHORIZATION])
    await client.handshake()
    params = {"name": f"heavy__{tool}", "arguments": arguments}
    try:
        result = await client.request("tools/call", params | {"_meta": {"progressToken": 1}})
    finally:
        await client.close()
    if result.get("isError"):
        raise LoadError(str(result)[:300])
    return result["content"][0]["text"]


async def send(url, data):
    for _ in range(3):
        if await call(url, "take", {"data": data, "stage": "test"}) != str(len(data)):
            raise LoadError("the arguments did not arrive whole")


async def rows(url, home):
    await send(url, [{"id": n, "name": f"row {n}", "tags": ["a"]} for n in range(100_000)])


async def integers(url, home):
    await send(url, [n % 7 for n in range(270_000)])


async def floats(url, home):
    await send(url, [n / 7 for n in range(600_000)])


async def streamed(url, home):
    for _ in range(100):
        if len(await call(url, "stream", {"bytes": 5_000_000}, "legacy")) != 5_000_000:
            raise LoadError("the result did not arrive whole")


async def locked(url, home):
    with closing(sqlite3.connect(Path(home, "mcpyard.db"), isolation_level=None)) as database:
        database.execute("BEGIN IMMEDIATE")
        for _ in range(_CASE_SECONDS):
            await call(url, "pid", {}, "legacy")
            await asyncio.sleep(1)


async def flood(url, home):
    await call(url, "flood", {"seconds": _CASE_SECONDS})


async def hung(url, home):
    first = await call(url, "pid", {})
    os.kill(int(first), signal.SIGSTOP)
    async with asyncio.timeout(60):
        while True:
            with suppress(TimeoutError, LoadError):
                async with asyncio.timeout(1):
                    if await call(url, "pid", {}) != first:
                        return


async def nothing(url, home):
    await asyncio.sleep(_CASE_SECONDS)


CASES = {
    "nothing": ("Nothing", nothing),
    "rows": ("100,000 rows under a recursive schema, 3 times", rows),
    "integers": ("270,000 small integers, 3 times", integers),
    "floats": ("10 MB of floats, 3 times", floats),
    "streamed": ("100 clients in turn, each streamed 5 MB", streamed),
    "locked": ("SQLite's write lock is held, and clients join", locked),
    "flood": ("A server floods its stderr", flood),
    "hung": ("A stopped server is called until it is restarted", hung),
}


def run_case(name, url, home):
    asyncio.run(CASES[name][1](url, home))


async def wait_beside(name, url, home, token):
    """The work is in another process, so that it cannot hold up the bystander's own loop."""
    client = HttpClient("modern", url, [f"Authorization: Bearer {token}"])
    params, waits = {"name": "echo__echo", "arguments": {"text": "hello"}}, []
    with ProcessPoolExecutor(1) as pool:
        work = pool.submit(run_case, name, url, home)
        while not work.done():
            began = time.perf_counter()
            if (await client.request("tools/call", params))["content"][0]["text"] != "hello":
                raise LoadError("wrong echo")
            waits.append(time.perf_counter() - began)
            await asyncio.sleep(_PAUSE_SECONDS)
        work.result()
    await client.close()
    return sorted(waits)


async def warm_up(url, token):
    await call(url, "take", {"data": [], "stage": "test"})
    client = HttpClient("modern", url, [f"Authorization: Bearer {token}"])
    await client.request("tools/call", {"name": "echo__echo", "arguments": {"text": ""}})
    await client.close()


def settled_memory(pid, url, before):
    """Without the captured traffic, which is kept on purpose, up to `captureMegabytes`."""
    request = urllib.request.Request(url.replace("/mcp", "/api/traffic"), method="DELETE")
    request.add_header("Authorization", f"Bearer {TOKEN}")
    urllib.request.urlopen(request).close()
    deadline = time.monotonic() + 15
    while memory_mb(pid) - before > MOST_GROWTH_MB / 3 and time.monotonic() < deadline:
        time.sleep(0.5)
    return memory_mb(pid)


def measure(name):
    with tempfile.TemporaryDirectory() as home:
        command = [sys.executable, "-m", "mcpyard", "token", "create", "bystander", "--json"]
        made = subprocess.check_output(command, env=ENVIRONMENT | {"MCPYARD_HOME": home})
        token = json.loads(made)["token"]
        with hub(_UPSTREAMS, home, policy=_POLICY) as (process, url):
            asyncio.run(warm_up(url, token))
            before = settled_memory(process.pid, url, float("inf"))
            waits = asyncio.run(wait_beside(name, url, home, token))
            peak, after = memory_mb(process.pid, "VmHWM"), settled_memory(process.pid, url, before)
    return waits[len(waits) // 2], waits[-1], before, peak, after


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES, nargs="+")
    lines = [["Work", "p50, ms", "Longest, ms", "MB before", "Peak", "After"]]
    failed = False
    for name in parser.parse_args().only or CASES:
        print(CASES[name][0], file=sys.stderr)
        usual, longest, before, peak, after = measure(name)
        lines.append([CASES[name][0], usual * 1e3, longest * 1e3, before, peak, after])
        failed |= longest > LONGEST_WAIT or after - before > MOST_GROWTH_MB
    print(table(lines), end="")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
