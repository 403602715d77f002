"""Five editor windows with ten published servers configured, directly and through the hub.

The windows open one after another, each in its own project. Each launches all its entries, lists
their tools and calls one, and stays open. The ten servers are all different. Through the hub, the
entries are those that `mcpyard install --replace` writes, and the first window starts the hub.

Memory is that of every server, `connect` and hub process. PSS counts a page that processes share
once, and RSS once for each. It fails if, with stored catalogues, the hub needs over half the PSS.
"""

import asyncio
import json
import os
import subprocess
import sys
import time
from contextlib import AsyncExitStack, ExitStack, suppress
from pathlib import Path
from statistics import median

from connect import launched, new_user
from load import LoadError, memory_mb
from measuring import say
from programs import PEERS, children_of, entry
from report import table

GOAL = 0.5
_SETTLE_SECONDS = 3


def node_server(name, *arguments, **env):
    program = PEERS / "npm/node_modules/.bin" / name
    return entry([str(PEERS / "node/bin/node"), str(program), *arguments], env=env)


def python_server(peer, name, *arguments):
    return entry([str(PEERS / peer / "bin" / name), *arguments])


SERVERS = {
    "everything": node_server("mcp-server-everything", "stdio"),
    "files": node_server("mcp-server-filesystem", "."),
    "memory": node_server("mcp-server-memory"),
    "playwright": node_server("playwright-mcp", "--headless", "--isolated"),
    "brave": node_server("brave-search-mcp-server", BRAVE_API_KEY="not-a-key"),
    "figma": node_server(
        "figma-developer-mcp", "--stdio", "--no-telemetry", FIGMA_API_KEY="not-a-key"
    ),
    "git": python_server("sdk2", "mcp-server-git"),
    "time": python_server("sdk2", "mcp-server-time"),
    "sqlite": python_server("sqlite", "mcp-server-sqlite", "--db-path", "yard.db"),
    "zvec": python_server("zvec", "zvec-mcp-server"),
}
# One for each window.
CALLS = [
    ("files", "list_allowed_directories", {}),
    ("git", "git_status", {"repo_path": "."}),
    ("memory", "read_graph", {}),
    ("sqlite", "list_tables", {}),
    ("everything", "echo", {"message": "hello"}),
]


async def be_a_window(servers, server, tool, arguments):
    """It is a process of its own, as an editor is. It stays until its input ends."""
    began, clients, tools = time.perf_counter(), {}, {}

    async def join(name):
        starting = launched(servers[name], dict(os.environ), ".")
        clients[name] = (await stack.enter_async_context(starting)).client
        tools[name] = await clients[name].list_tools()

    async with AsyncExitStack() as stack:
        async with asyncio.timeout(300):
            await asyncio.gather(*map(join, servers))
            call = {"name": tool, "arguments": arguments}
            result = await clients[server].request("tools/call", call)
        if result.get("isError"):
            raise LoadError(f"{tool}: {str(result)[:300]}")
        print(json.dumps([time.perf_counter() - began, tools]), flush=True)
        await asyncio.to_thread(sys.stdin.read)


def descendants(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return {each for child in children_of(pid) for each in (child, *descendants(child))}
    return set()


def total_memory(pids):
    """Processes, PSS and RSS. One that has ended meanwhile counts for nothing."""
    found = []
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):
            rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
            found.append((int(rollup.split("Pss:")[1].split()[0]) / 1024, memory_mb(pid)))
    return len(found), *map(sum, zip(*found, strict=True))


def open_windows(user, servers):
    """Processes, PSS, RSS, and the seconds to the result in the first window and in a later one."""
    pids, seconds, pipe = set(), [], subprocess.PIPE
    with ExitStack() as stack:
        windows = []
        for call in CALLS:
            project = user.home / f"project-{call[0]}"
            subprocess.run(["git", "init", "--quiet", project], check=True)
            argv = [sys.executable, Path(__file__).resolve(), json.dumps([servers, *call])]
            window = subprocess.Popen(
                argv, cwd=project, env=user.environment, stdin=pipe, stdout=pipe
            )
            windows.append(stack.enter_context(window))
            if not (line := window.stdout.readline()):
                raise SystemExit("A window failed. Are the peers installed (`make peers`)?")
            elapsed, tools = json.loads(line)
            if empty := [name for name in SERVERS if not tools[name]]:
                raise SystemExit(f"No tools were listed for {', '.join(empty)}.")
            seconds.append(elapsed)
        time.sleep(_SETTLE_SECONDS)
        if servers is not SERVERS:
            hub = json.loads(user.mcpyard("status", "--json"))["pid"]
            pids = {hub, *descendants(hub)}
        pids = pids.union(*(descendants(window.pid) for window in windows))
        return [*total_memory(pids), seconds[0], median(seconds[1:])]


def main():
    with new_user(SERVERS) as user:
        say("Warming the disk's cache")
        open_windows(user, SERVERS)
        say("Directly")
        direct = open_windows(user, SERVERS)
        moved = user.move_to_the_hub()
        say("Through the hub, for the first time")
        first = open_windows(user, moved)
        user.mcpyard("stop")
        say("Through the hub, with stored catalogues")
        stored = open_windows(user, moved)
    works = ["Processes", "PSS, MB", "RSS, MB", "First window's result, s", "A later window's, s"]
    rows = [["Work", "Directly", "Hub, first run", "Ratio", "Hub, stored catalogues", "Ratio"]]
    for work, theirs, cold, warm in zip(works, direct, first, stored, strict=True):
        rows.append([work, theirs, cold, f"{cold / theirs:.2f}x", warm, f"{warm / theirs:.2f}x"])
    print(table(rows), end="")
    return int(stored[1] / direct[1] > GOAL)


if __name__ == "__main__":
    sys.exit(asyncio.run(be_a_window(*json.loads(sys.argv[1]))) if sys.argv[1:] else main())
