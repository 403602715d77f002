"""Starting the probe, or any entry, and looking around from inside it."""

import json
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from mcpyard import ClientGroup
from tests.support.programs import entry

PROBE = Path(__file__).with_name("probe.py")
PYTHON = os.path.realpath(sys.executable)
MISSING = "FileNotFoundError"
READ_ONLY = "OSError"


def probe(**sandbox):
    return entry([PYTHON, "-S", PROBE], sandbox=sandbox)


class Inside:
    def __init__(self, client, tool="run"):
        self.client, self._tool = client, tool

    async def run(self, code):
        return json.loads((await self.client.call_tool(self._tool, {"code": code})).text)

    async def value(self, expression):
        return await self.run(f"import os, socket, sys\nresult = {expression}")

    async def read(self, path):
        return await self.value(f"open({str(path)!r}).read()")

    async def write(self, path):
        return await self.value(f"open({str(path)!r}, 'w').write('x') and 'written'")


def _group(server):
    """The configuration file goes in the working directory."""
    return ClientGroup(put(Path("mcp.json"), json.dumps({"mcpServers": {"box": server}})))


@asynccontextmanager
async def started(server):
    async with _group(server) as group:
        yield Inside(group["box"])


async def refusal(server):
    async with _group(server) as group:
        return group.failures["box"].message


def put(path, text="secret", mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path
