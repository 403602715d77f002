"""Recall, tokens saved and search time, through `find_tools` on a real hub.

DATA is a folder with tools.jsonl and queries.jsonl from LiveMCPBench (icip-cas, Apache-2.0).
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import mean, median

from programs import SERVERS, TOKEN, entry, hub

from mcpyard import Client
from mcpyard.app.doctor import BYTES_PER_TOKEN

BUNDLES = {"all": {"include": ["*"], "search": True}}
MANY = 5000
PATIENCE_SECONDS = 600


def tokens(value):
    return (
        len(json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode())
        // BYTES_PER_TOKEN
    )


async def find(client, query):
    return (await client.call_tool("find_tools", {"query": query, "limit": 5})).structured_content


@asynccontextmanager
async def searching(tools, mode):
    """Yields a client of the search bundle and the whole list, once searches are in that mode."""
    by_server = defaultdict(list)
    for tool in tools:
        own = {key: value for key, value in tool.items() if key != "server"}
        by_server[tool["server"]].append(
            own | {"_meta": {"label": tool.get("label", tool["name"])}}
        )
    with tempfile.TemporaryDirectory() as folder:
        servers = {}
        for number, (key, listed) in enumerate(by_server.items()):
            (file := Path(folder, f"{number}.json")).write_text(json.dumps(listed))
            command = [sys.executable, "-S", str(SERVERS / "lister.py"), str(file)]
            servers[key] = entry(command, protocol="2025-11-25")
        with hub(servers, bundles=BUNDLES, search={"keywordsOnly": mode == "keyword"}) as (_, url):
            headers = {"Authorization": f"Bearer {TOKEN}"}
            async with (
                Client(url, headers=headers) as whole,
                Client(f"{url}/all", headers=headers) as client,
            ):
                print(f"Indexing {len(tools)} tools for {mode} search", file=sys.stderr)
                async with asyncio.timeout(PATIENCE_SECONDS):
                    while len(listed := (await whole.request("tools/list"))["tools"]) < len(tools):
                        await asyncio.sleep(0.5)
                    while (await find(client, "ready"))["mode"] != mode:
                        await asyncio.sleep(0.5)
                yield client, listed


def unlabelled(tools):
    return [{key: value for key, value in tool.items() if key != "_meta"} for tool in tools]


async def measure_recall(tools, tasks, mode):
    async with searching(tools, mode) as (client, listed):
        standing, recalls, spent = tokens((await client.request("tools/list"))["tools"]), [], []
        for task in tasks:
            found = [tool for step in task["steps"] for tool in (await find(client, step))["tools"]]
            gold = set(task["gold"])
            recalls.append(len(gold & {tool["_meta"]["label"] for tool in found}) / len(gold))
            spent.append(standing + tokens(unlabelled(found)))
    tuning, other, whole = mean(recalls[::2]), mean(recalls[1::2]), tokens(unlabelled(listed))
    print(f"{mode}: recall {tuning:.3f} on the tuning half and {other:.3f} on the other")
    print(f"  {mean(recalls):.3f} in all; {mean(spent):.0f} tokens for a task, against {whole}")


async def measure_time(tools, tasks):
    many = [
        tool | {"name": f"{tool['name']}_{n // len(tools)}", "label": tool["name"]}
        for n in range(MANY)
        for tool in [tools[n % len(tools)]]
    ]
    async with searching(many, "hybrid") as (client, _):
        times = []
        for step in [step for task in tasks for step in task["steps"]]:
            began = time.perf_counter()
            await find(client, step)
            times.append((time.perf_counter() - began) * 1000)
    p99 = sorted(times)[len(times) * 99 // 100]
    print(f"{MANY} tools: {median(times):.1f} ms at the median, {p99:.1f} ms at p99")


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    folder = parser.parse_args().data
    tools, tasks = (
        list(map(json.loads, (folder / f"{name}.jsonl").read_text().splitlines()))
        for name in ("tools", "queries")
    )
    for mode in ("hybrid", "keyword"):
        await measure_recall(tools, tasks, mode)
    await measure_time(tools, tasks)


if __name__ == "__main__":
    asyncio.run(main())
