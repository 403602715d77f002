"""This checkout's hub beside that of an earlier commit: calls, projects and changes."""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import jobs
from contestants import our_hub, raw_echo
from guarded import variables
from load import LIMIT, VERSIONS, HttpClient, StdioClient, cpu_seconds, memory_mb
from measuring import Effort, all_started, say, take_turns
from programs import (
    AUTHORIZATION,
    ENVIRONMENT,
    SERVERS,
    SOURCE,
    TOKEN,
    entry,
    free_port,
    listening,
)
from report import table

PROJECTS = 100
CHANGES = 20
_MCPYARD = [sys.executable, "-m", "mcpyard"]


async def calls(sources, effort):
    """A process's luck with its memory layout moves its CPU by several percent, so each has 3."""
    hubs = [our_hub(raw_echo(), source=source) for source in sources for _ in range(3)]
    for era in VERSIONS:
        for callers in (1, 32):
            async with all_started(hubs, era) as started:
                found = await take_turns([(hub, jobs.echo) for hub in started], callers, effort)
            means = (sum(f.cpu_us for f in found[at : at + 3]) / 3 for at in (0, 3))
            yield [f"CPU per call, {VERSIONS[era]}, {callers} at once, µs", *means]


@asynccontextmanager
async def serving(source, tools):
    with tempfile.TemporaryDirectory() as home:
        servers = {
            "many": entry(list(map(str, raw_echo(tools)))),
            "heavy": entry([sys.executable, str(SERVERS / "heavy.py")]),
        }
        Path(home, "mcp.json").write_text(json.dumps({"mcpServers": servers}))
        port, env = free_port(), variables(home, source) | {"MCPYARD_TOKEN": TOKEN}
        with listening([*_MCPYARD, "serve", "--port", port], port, env) as process:
            client = HttpClient("modern", f"http://127.0.0.1:{port}/mcp", [AUTHORIZATION])
            await until_listed(client, tools)
            await spent_until_rest(process.pid)
            yield process.pid, client, Path(home), env
            await client.close()


async def until_listed(client, tools):
    async with asyncio.timeout(60):
        while len(await client.list_tools()) < tools:
            await asyncio.sleep(0.1)


async def spent_until_rest(pid):
    """All the seconds of CPU that it has used, once it has been quiet for 1.5 s."""
    before = -1
    while (now := cpu_seconds(pid)) - before > 0.03:
        before = now
        await asyncio.sleep(1.5)
    return now


async def projects(source):
    async with serving(source, 1000) as (pid, _, home, env):
        before = memory_mb(pid)
        for number in range(PROJECTS):
            (folder := home / f"project-{number}").mkdir()
            pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
            window = await asyncio.create_subprocess_exec(
                *_MCPYARD, "connect", **pipes, cwd=folder, env=ENVIRONMENT | env, limit=LIMIT
            )
            await (client := StdioClient("legacy", window)).handshake()
            await until_listed(client, 1000)
            await client.close()
        spent, growth = await spent_until_rest(pid), memory_mb(pid) - before
        with (home / "mcp.json").open("a") as file:
            file.write("\n// A comment.\n")
        await asyncio.sleep(1)
        return growth, (await spent_until_rest(pid) - spent) * 1e3


async def change(source, tools):
    async with serving(source, tools) as (pid, client, _, _):
        before = 0
        for count in range(CHANGES + 1):
            await client.request("tools/call", {"name": "heavy__grow", "arguments": {}})
            await asyncio.sleep(0.3)
            while len((await client.request("resources/list", {}))["resources"]) <= count:
                await asyncio.sleep(0.1)
            before = before or await spent_until_rest(pid)
        return (await spent_until_rest(pid) - before) * 1e3 / CHANGES


async def measure(sources, parts, effort):
    if "calls" in parts:
        async for row in calls(sources, effort):
            yield row
    if "projects" in parts:
        growths, edits = zip(*[await projects(source) for source in sources], strict=True)
        yield [f"Growth from {PROJECTS} projects opened and closed, with 1,000 tools, MB", *growths]
        yield ["CPU for a comment then added to the file, ms", *edits]
    for tools in (10, 10_000) if "changes" in parts else ():
        costs = [await change(source, tools) for source in sources]
        yield [f"CPU for a new resource, beside another server's {tools:,} tools, ms", *costs]


async def main():
    parts = ["calls", "projects", "changes"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as earlier:
        unpack(options.commit, earlier)
        lines = [["Work", options.commit, "Now", "Ratio"]]
        sources = [Path(earlier, "src"), SOURCE]
        async for work, then, now in measure(sources, options.only, Effort(options.rounds, 0.3)):
            say(work)
            lines.append([work, then, now, f"{now / then:.2f}"])
    print(table(lines), end="")


def unpack(commit, folder):
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=SOURCE.parent)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)


if __name__ == "__main__":
    asyncio.run(main())
