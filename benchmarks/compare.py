"""mcpyard beside its peers: CPU per call, start-up time and memory, as a Markdown table.

The contestants take turns within each round, and the median of the rounds is reported. Every reply
is checked. Only ratios within one run mean anything.
"""

import argparse
import json
import shlex
import subprocess
import sys
from contextlib import contextmanager
from statistics import median

from programs import AUTHORIZATION, HERE, PEERS, RAW_ECHO, SERVERS, entry, free_port, hub, listening

OURS = [sys.executable, SERVERS / "echo_ours.py"]
SDK = [PEERS / "sdk2/bin/python", SERVERS / "echo_sdk.py"]


@contextmanager
def on_stdio(argv):
    yield ["--stdio", shlex.join(map(str, argv))]


@contextmanager
def on_http(argv, before_port=(), after_port=()):
    port = free_port()
    with listening([*argv, *before_port, port, *after_port], port) as process:
        yield ["--url", f"http://127.0.0.1:{port}/mcp", "--pid", process.pid]


@contextmanager
def our_hub():
    with hub({"echo": entry(RAW_ECHO, prefix="")}) as (process, url):
        yield ["--url", url, "--pid", process.pid, "--header", AUTHORIZATION]


def mcp_proxy():
    program = [PEERS / "proxy/bin/mcp-proxy", "--log-level", "WARNING", "--host", "127.0.0.1"]
    return on_http(program, ["--port"], ["--", *RAW_ECHO])


BOTH_ERAS = {"legacy": "legacy", "modern": "modern"}
# For each work: the peer's name, ours and theirs, and the era that the peer takes for each of ours.
WORKS = {
    "stdio server": ("mcp 2.4", lambda: on_stdio(OURS), lambda: on_stdio(SDK), BOTH_ERAS),
    "HTTP server": ("mcp 2.4", lambda: on_http(OURS), lambda: on_http(SDK), BOTH_ERAS),
    "hub": ("mcp-proxy", our_hub, mcp_proxy, dict.fromkeys(BOTH_ERAS, "legacy")),
}
REVISIONS = {"legacy": "2025-11-25", "modern": "2026-07-28"}


def measure(target, era, callers, seconds):
    words = [
        *target,
        "--era",
        era,
        "--concurrency",
        callers,
        "--calls",
        20_000,
        "--seconds",
        seconds,
    ]
    command = [sys.executable, HERE / "load.py", *map(str, words)]
    report = json.loads(subprocess.run(command, capture_output=True, text=True).stdout)
    if "error" in report:
        raise SystemExit(f"{shlex.join(map(str, words))}: {report['error']}")
    return report


def medians(reports):
    numbers = [key for key, value in reports[0].items() if isinstance(value, int | float)]
    return {key: median(report[key] for report in reports) for key in numbers}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(WORKS), action="append")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2, help="of each measurement")
    options = parser.parse_args()
    print(
        "| Work | Revision | Callers | Ours, µs | Peer | Peer, µs | Ratio | Ours, MB | Peer, MB |"
    )
    print("|---|---|--:|--:|---|--:|--:|--:|--:|")
    starts = []
    for work in options.only or WORKS:
        peer, start_ours, start_theirs, eras = WORKS[work]
        with start_ours() as our_target, start_theirs() as their_target:
            for era, callers in [(era, callers) for era in eras for callers in (1, 32)]:
                print(f"Measuring: {work}, {REVISIONS[era]}, {callers} at once", file=sys.stderr)
                contestants = (our_target, era), (their_target, eras[era])
                rounds = [
                    [measure(*contestant, callers, options.seconds) for contestant in contestants]
                    for _ in range(options.rounds)
                ]
                ours, theirs = (medians(reports) for reports in zip(*rounds, strict=True))
                mine, other = ours["cpu_us_per_call"], theirs["cpu_us_per_call"]
                print(
                    f"| {work} | {REVISIONS[era]} | {callers} | {mine:.0f} | {peer} | {other:.0f} "
                    f"| {other / mine:.1f}x | {ours['rss_mb']:.0f} | {theirs['rss_mb']:.0f} |",
                    flush=True,
                )
                if "startup_ms" in ours:
                    starts.append((ours["startup_ms"], theirs["startup_ms"]))
    if starts:
        mine, other = map(median, zip(*starts, strict=True))
        times = f"{mine:.0f} ms against {other:.0f} ms, {other / mine:.1f}x"
        print(f"\nFrom launch to the first tools/list on stdio: {times}.")


if __name__ == "__main__":
    main()
