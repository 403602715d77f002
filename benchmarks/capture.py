"""What capturing the traffic costs a hub while nobody reads it."""

import argparse
import asyncio
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from jobs import make_calls
from load import HttpClient, cpu_seconds, memory_mb
from programs import AUTHORIZATION, RAW_ECHO, TOKEN, entry, free_port, hub, listening

SERVERS = {"echo": entry(RAW_ECHO, prefix="")}
OFF = {"capture": False}
ROUNDS, CALLS, CALLERS = 60, 320, 32
KEPT = 10_000  # After so many calls, each one evicts an exchange.
COUNTED = 960
ERAS = {"2025-11-25": "legacy", "2026-07-28": "modern"}


async def costs_of(era, hubs):
    """For each hub, the microseconds of CPU per call in each round."""
    turns = [(process.pid, HttpClient(era, url, [AUTHORIZATION]), []) for process, url in hubs]
    for _, client, _ in turns:
        await client.handshake()
        await make_calls(client, KEPT, CALLERS)
    for _ in range(ROUNDS):
        for pid, client, costs in random.sample(turns, len(turns)):
            before = cpu_seconds(pid)
            await make_calls(client, CALLS, CALLERS)
            costs.append((cpu_seconds(pid) - before) / CALLS * 1e6)
    for _, client, _ in turns:
        await client.close()
    return [costs for _, _, costs in turns]


def excess(costs, base):
    return statistics.median(cost - other for cost, other in zip(costs, base, strict=True))


def compare_cpu():
    """The hubs take short turns, so that other load on the machine falls on all alike.

    Two have no capture: the difference between those is what the method cannot tell apart.
    """
    print("| Revision | Off, µs | On, µs more | Off again, µs more | Off, MB | On, MB |")
    for revision, era in ERAS.items():
        with (
            hub(SERVERS, monitor=OFF) as off,
            hub(SERVERS) as on,
            hub(SERVERS, monitor=OFF) as control,
        ):
            base, capturing, again = asyncio.run(costs_of(era, [off, on, control]))
            print(
                f"| {revision} | {statistics.median(base):.0f} | {excess(capturing, base):+.1f} "
                f"| {excess(again, base):+.1f} "
                f"| {memory_mb(off[0].pid):.0f} | {memory_mb(on[0].pid):.0f} |"
            )


async def call_counted(era, pid, port):
    client = HttpClient(era, f"http://127.0.0.1:{port}/mcp", [AUTHORIZATION])
    await client.handshake()
    for calls, counting in ((KEPT, "on"), (COUNTED, "off")):
        await make_calls(client, calls, CALLERS)
        argv = ["callgrind_control", f"--instr={counting}", str(pid)]
        await asyncio.to_thread(subprocess.run, argv, check=True, capture_output=True)
    await client.close()


def instructions(era, monitor):
    """Per call, on all of the hub's threads."""
    with tempfile.TemporaryDirectory() as scratch:
        config, counts, port = Path(scratch, "mcp.json"), Path(scratch, "counts"), free_port()
        config.write_text(json.dumps({"mcpServers": SERVERS, "monitor": monitor}))
        argv = [
            *("valgrind", "--tool=callgrind", "--instr-atstart=no"),
            f"--callgrind-out-file={counts}",
            *(sys.executable, "-m", "mcpyard", "serve", config, "--port", port),
        ]
        env = {"MCPYARD_HOME": scratch, "MCPYARD_TOKEN": TOKEN, "PYTHONHASHSEED": "0"}
        with listening(argv, port, env) as process:
            asyncio.run(call_counted(era, process.pid, port))
        return int(re.search(r"totals: (\d+)", counts.read_text())[1]) // COUNTED


def compare_instructions():
    print("| Revision | Off | On | More |")
    for revision, era in ERAS.items():
        off, on = instructions(era, OFF), instructions(era, {})
        print(f"| {revision} | {off:,} | {on:,} | {on / off - 1:.1%} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--instructions", action="store_true", help="count them, with Valgrind")
    (compare_instructions if parser.parse_args().instructions else compare_cpu)()
