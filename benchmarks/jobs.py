"""The requests that are timed. Each checks its reply, and raises LoadError if that is wrong."""

import asyncio
import itertools
import time

from load import LoadError

MB = 1_000_000
ECHO_BYTES = 100

_numbers = itertools.count()


def new_text():
    """No two calls are alike, so that a reply can be neither cached nor crossed."""
    return f"{next(_numbers)}-".ljust(ECHO_BYTES, "x")


async def _expect(client, tool, arguments, text):
    result = await client.request("tools/call", {"name": tool, "arguments": arguments})
    if result.get("isError") or [block.get("text") for block in result["content"]] != [text]:
        raise LoadError(f"wrong result from {tool}: {str(result)[:300]}")


async def echo(client):
    text = new_text()
    await _expect(client, "echo", {"text": text}, text)


def big_result(size):
    text = "x" * size
    return lambda client: _expect(client, "big", {"bytes": size}, text)


def listing(count):
    wanted = {f"tool_{number}" for number in range(count)}

    async def job(client):
        if missing := wanted.difference(await client.list_tools()):
            raise LoadError(f"tools/list lacks {len(missing)} tools")

    return job


async def repeat(job, client, callers, seconds):
    """The latency of each request. Each caller makes at least one."""
    latencies, deadline = [], time.perf_counter() + seconds

    async def caller():
        while True:
            start = time.perf_counter()
            await job(client)
            latencies.append((end := time.perf_counter()) - start)
            if end > deadline:
                return

    await asyncio.gather(*(caller() for _ in range(callers)))
    return latencies


async def make_calls(client, calls, callers):
    """So many echoes in all, however long they take."""
    numbers = iter(range(calls))

    async def caller():
        for _ in numbers:
            await echo(client)

    await asyncio.gather(*(caller() for _ in range(callers)))
