"""What a hub holds with 20 servers configured and none running, once it has listed their tools."""

import asyncio
import tempfile
import time

from load import HttpClient, cpu_seconds, memory_mb
from programs import AUTHORIZATION, RAW_ECHO, children_of, entry, hub

SERVERS = {f"server{n}": entry([*RAW_ECHO, "--tools", str(17 + n)]) for n in range(20)}
TOOLS = sum(4 + 17 + n for n in range(20))
IDLE_SECONDS = 10


async def list_everything(url):
    client, deadline = HttpClient("modern", url, [AUTHORIZATION]), time.monotonic() + 60
    while (count := len(await client.list_tools())) < TOOLS and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    await client.close()
    return count


def main():
    with tempfile.TemporaryDirectory() as home:
        with hub(SERVERS, home) as (_, url):
            asyncio.run(list_everything(url))
        with hub(SERVERS, home) as (process, url):
            tools = asyncio.run(list_everything(url))
            before = cpu_seconds(process.pid)
            time.sleep(IDLE_SECONDS)
            share = (cpu_seconds(process.pid) - before) / IDLE_SECONDS
            children = len(children_of(process.pid))
            print(f"{tools} tools listed, {children} child processes,", end=" ")
            print(f"{memory_mb(process.pid)} MB, {share:.2%} of a core.")
    return int(tools != TOOLS or children > 0)


if __name__ == "__main__":
    raise SystemExit(main())
