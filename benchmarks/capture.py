"""What capturing the traffic costs: two hubs take turns, one with it and one without."""

import argparse
import asyncio
import json
import statistics
import time
import urllib.request

from load import HttpClient, cpu_seconds, drive, memory_mb
from programs import AUTHORIZATION, RAW_ECHO, TOKEN, entry, hub

SERVERS = {"echo": entry(RAW_ECHO, prefix="")}
LOAD = argparse.Namespace(seconds=60, payload=100, list=False, tool="echo", concurrency=32)
ROUNDS, CALLS = 30, 1000


async def compare(era, hubs):
    clients = [HttpClient(era, url, [AUTHORIZATION]) for _, url in hubs]
    costs = [[], []]
    for client in clients:
        await client.handshake()
        await drive(client, LOAD, 10_000, 0)  # Fills the capture, so that each call evicts one.
    for _ in range(ROUNDS):
        for (process, _), client, cost in zip(hubs, clients, costs, strict=True):
            before = cpu_seconds(process.pid)
            await drive(client, LOAD, CALLS, 0)
            cost.append((cpu_seconds(process.pid) - before) / CALLS * 1e6)
    for client in clients:
        await client.close()
    return costs


def main():
    print("| Revision | Off, µs | On, µs | Difference, µs | Off, MB | On, MB | Listing all |")
    for era in ("legacy", "modern"):
        with hub(SERVERS, monitor={"capture": False}) as off, hub(SERVERS) as on:
            without, with_it = asyncio.run(compare(era, [off, on]))
            added = statistics.median(map(float.__sub__, with_it, without))
            memory = [memory_mb(process.pid) for process, _ in (off, on)]
            url = on[1].replace("/mcp", "/api/traffic")
            request = urllib.request.Request(url, headers={"Authorization": f"Bearer {TOKEN}"})
            for _ in range(2):  # The first also loads the admin API.
                began = time.perf_counter()
                with urllib.request.urlopen(request) as response:
                    count = len(json.load(response)["exchanges"])
            print(
                f"| {era} | {statistics.median(without):.0f} | {statistics.median(with_it):.0f} "
                f"| {added:.1f} | {memory[0]:.0f} | {memory[1]:.0f} "
                f"| {count} in {(time.perf_counter() - began) * 1000:.0f} ms |"
            )


if __name__ == "__main__":
    main()
