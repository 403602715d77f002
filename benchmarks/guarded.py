"""A hub as a team would run it: with a named token, a policy, validation and audit."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

from jobs import echo
from load import HttpClient, LoadError
from programs import ENVIRONMENT, SOURCE, free_port, listening

_MCPYARD = [sys.executable, "-m", "mcpyard"]
_PRINCIPAL = "load"
_BARRED = "forbidden"
# With a condition, so that each call's arguments must be read and judged.
_POLICY = [{"match": "echo__*", "when": {"text": {"matches": _BARRED}}, "action": "deny"}]


def variables(home, source):
    """`source` is the folder of the package to run."""
    return {"MCPYARD_HOME": str(home), "PYTHONPATH": str(source)}


def _command(home, source, *words):
    env = ENVIRONMENT | variables(home, source)
    return subprocess.check_output([*_MCPYARD, *words], env=env, text=True)


@cache
def _prepared_home(source):
    """Each hub gets a copy, since making a database takes longer than starting a hub."""
    folder = tempfile.TemporaryDirectory()
    made = json.loads(_command(folder.name, source, "token", "create", _PRINCIPAL, "--json"))
    return folder, made["token"]


class GuardedHub:
    def __init__(self, home, server, source):
        prepared, self._token = _prepared_home(source)
        self._source = source
        self._home = shutil.copytree(prepared.name, home, dirs_exist_ok=True)
        self._server = server | {"prefix": ""}
        self._write()
        self.port = free_port()
        self.launched = time.perf_counter()
        self.pid = None

    def _write(self):
        config = {"mcpServers": {"echo": self._server}, "policy": _POLICY}
        Path(self._home, "mcp.json").write_text(json.dumps(config))

    def client(self, era):
        url = f"http://127.0.0.1:{self.port}/mcp"
        return HttpClient(era, url, [f"Authorization: Bearer {self._token}"])

    def change_tools(self):
        self._server["tools"] = {"echo": {"hint": "Changed."}}
        self._write()

    async def try_guards(self):
        """One call that passes, one that lacks an argument, and one that the policy denies."""
        client = self.client("modern")
        await echo(client)
        for arguments in ({}, {"text": _BARRED}):
            await client.request("tools/call", {"name": "echo", "arguments": arguments})
        await client.close()

    def check_audit(self):
        """The figures would flatter a hub whose guards were off."""
        words = "audit", "--principal", _PRINCIPAL, "--limit", "3", "--json"
        lines = _command(self._home, self._source, *words)
        records = [json.loads(line) for line in lines.splitlines()]
        if [record["outcome"] for record in records] != ["ok", "refused", "refused"]:
            raise LoadError(f"the hub's guards were not all on: {records}")


@asynccontextmanager
async def guarded_hub(server, source=SOURCE):
    with tempfile.TemporaryDirectory() as home:
        hub = GuardedHub(home, server, source)
        argv = [*_MCPYARD, "serve", "--port", hub.port]
        with listening(argv, hub.port, variables(home, source)) as process:
            hub.pid = process.pid
            yield hub
            await hub.try_guards()
        hub.check_audit()
