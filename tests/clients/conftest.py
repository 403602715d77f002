import json
import sys

import pytest

from mcpyard import Client
from tests.support.programs import MCPYARD, SERVERS, entry, mcpyard

WITNESS = [sys.executable, "-S", str(SERVERS / "witness.py")]
CONNECT = [*MCPYARD, "connect"]


def witness(**keys):
    return entry(WITNESS, **keys)


async def whoami(client, tool="whoami", **arguments):
    return json.loads((await client.call_tool(tool, arguments)).text)


async def names(client):
    return [tool.name for tool in await client.list_tools()]


def status():
    return json.loads(mcpyard("status", "--json").stdout)


@pytest.fixture
def configure(home):
    """Writes the user's own file. The hub that a test starts on it is stopped at the end."""

    def write(servers, **top_level):
        home.mkdir(exist_ok=True)
        (home / "mcp.json").write_text(json.dumps({"mcpServers": servers, **top_level}))

    yield write
    assert mcpyard("stop").returncode == 0
    log = (home / "hub.log").read_text() if (home / "hub.log").exists() else ""
    assert "Traceback" not in log, log


@pytest.fixture
def window(home, tmp_path):
    """An editor's entry that launches `connect`."""

    def open_window(*words, env=None, cwd=tmp_path, **options):
        variables = {"MCPYARD_HOME": str(home), **(env or {})}
        return Client([*CONNECT, *words], env=variables, cwd=cwd, **options)

    return open_window


@pytest.fixture
def folder(tmp_path):
    def make(name):
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        return tmp_path / name

    return make


@pytest.fixture
def starts(tmp_path):
    """`env` is for the witness's entry, and calling it gives the processes started so far."""
    path = tmp_path / "starts"
    path.touch()

    def started():
        return [int(pid) for pid in path.read_text().split()]

    started.env = {"WITNESS_STARTS": str(path)}
    return started
