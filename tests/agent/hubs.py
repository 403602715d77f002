"""Hubs with agents, and a record of the tool calls that outlives them."""

import json
import os
import time

from tests.support.programs import MCPYARD, PATIENCE, ROOT, entry, mcpyard
from tests.support.registry import Api
from tests.support.wire import Http


def until(read):
    """The first value that is true, for what announces itself to nobody."""
    deadline = time.monotonic() + PATIENCE
    while not (value := read()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


class Ledger:
    def __init__(self, folder):
        self._file = folder / "ledger"
        self._file.touch()
        program = ROOT / "tests" / "agent" / "programs" / "ledger.py"
        self.server = entry([*MCPYARD, "run", program], env={"LEDGER": str(self._file)})

    @property
    def entries(self):
        return self._file.read_text().splitlines()

    def write(self, text):
        with self._file.open("a") as file:
            file.write(f"{text}\n")

    def wait_for(self, *wanted):
        until(lambda: set(wanted) <= set(self.entries))


class Runs(Api):
    def submit(self, agent, prompt):
        return self.ok("POST", "/api/runs", {"agent": agent, "prompt": prompt})["id"]

    def get(self, run_id):
        return self.ok("GET", f"/api/runs/{run_id}")

    def latest(self, agent):
        return self.get(self.ok("GET", f"/api/runs?agent={agent}&limit=1")[0]["id"])

    def ended(self, run_id):
        with Http(self._url, self._headers) as http:
            states = http.start("GET", path=f"/api/runs/{run_id}/follow").getresponse()
            return json.loads(states.read().splitlines()[-1])


class Office:
    def __init__(self, hub, ledger, env):
        self.hub, self.ledger, self.env, self.runs = hub, ledger, env, Runs(hub)

    def command(self, *words, **options):
        return mcpyard(*words, env=os.environ | self.env, **options)


def calls_in(run):
    """The name and status of each tool call in the tree."""
    for step in run["steps"]:
        if step["kind"] == "tool":
            yield step["name"], step["status"]
        if step["run"]:
            yield from calls_in(step["run"])
