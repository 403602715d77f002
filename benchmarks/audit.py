"""What the audit log adds to a hub's CPU per call, in all its threads, and what a kill loses.

Two hubs, with and without it, take turns. With MCPYARD_DATABASE_URL they use PostgreSQL, whose own
CPU is not counted.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from datetime import datetime
from statistics import median

from compare import measure
from programs import AUTHORIZATION, HERE, RAW_ECHO, entry, hub

SERVERS = {"echo": entry(RAW_ECHO, prefix="")}


def lost_to_a_kill():
    """Milliseconds between the end of the last call on record and the kill, under load."""
    with tempfile.TemporaryDirectory() as home, hub(SERVERS, home) as (process, url):
        target = ["--url", url, "--pid", str(process.pid), "--header", AUTHORIZATION]
        load = [sys.executable, HERE / "load.py", *target, "--concurrency=32", "--calls=1000000"]
        with subprocess.Popen(load, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
            time.sleep(2 + random.random())
            process.kill()
            killed = time.time()
        command = [sys.executable, "-m", "mcpyard", "audit", "--json", "--limit=1"]
        last = json.loads(subprocess.check_output(command, env=os.environ | {"MCPYARD_HOME": home}))
    return (killed - datetime.fromisoformat(last["time"]).timestamp()) * 1e3 - last["durationMs"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=1, help="of each measurement")
    parser.add_argument("--strict", action="store_true")
    options = parser.parse_args()
    print(
        "| Callers | Without, µs | With, µs | Added, µs | Calls a second |\n|--:|--:|--:|--:|--:|"
    )
    with ExitStack() as stack:
        targets = []
        for audit in ({"enabled": False}, {"strict": options.strict}):
            process, url = stack.enter_context(hub(SERVERS, audit=audit))
            targets.append(["--url", url, "--pid", process.pid, "--header", AUTHORIZATION])
        for callers in (1, 32):
            rounds = [
                [measure(target, "modern", callers, options.seconds) for target in targets]
                for _ in range(options.rounds)
            ]
            costs = [[report["cpu_us_per_call"] for report in pair] for pair in rounds]
            off, on = map(median, zip(*costs, strict=True))
            added = median(on - off for off, on in costs)
            rate = median(pair[1]["calls_per_s"] for pair in rounds)
            print(f"| {callers} | {off:.0f} | {on:.0f} | {added:.1f} | {rate:,.0f} |", flush=True)
    losses = [lost_to_a_kill() for _ in range(options.rounds)]
    print(f"\nLost to SIGKILL: the last {median(losses):.0f} ms, and at most {max(losses):.0f} ms.")


if __name__ == "__main__":
    main()
