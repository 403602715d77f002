"""The official conformance suite. Its exit code overlooks warnings, so its checks are read."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import peers
from tests.support.programs import MCPYARD, NEW, OLD, entry

HERE = Path(__file__).parent
REQUIREMENTS = peers.PEERS / "npm/node_modules/@modelcontextprotocol/conformance/requirements"
REQUIRED_OF_SERVERS = {OLD: 30, NEW: 37}
TASK_SCENARIOS = 9
REQUIRED_OF_CLIENTS = {OLD: 18, NEW: 32}
OPTIONAL_OF_CLIENTS = [
    "client-credentials-basic",
    "client-credentials-jwt",
    "json-schema-2020-12-preservation",
]
NOT_SUPPORTED = ["dpop", "dpop-nonce", "enterprise-managed-authorization", "wif-jwt-bearer"]
CLIENT_SECONDS = 300  # For all of a revision's scenarios.


def required_scenarios(revision, role):
    peers.node_program("conformance")
    text = (REQUIREMENTS / f"{revision}.yaml").read_text()
    section = re.search(rf"^{role}:\n(.*?)^\w", text, re.MULTILINE | re.DOTALL)[1]
    return re.findall(r"^\s*- (\S+)", section, re.MULTILINE)


def run_suite(folder, *words, wrapper=()):
    """The checks of each scenario that ran."""
    command = [*wrapper, *peers.node_program("conformance"), *words, "-o", folder]
    finished = subprocess.run(command, capture_output=True, text=True, env=peers.node_environment())
    assert finished.returncode == 0, (finished.stdout + finished.stderr)[-6000:]
    return {
        re.sub(r"^server-|-\d{4}-\d\d-\d\dT.*", "", file.parent.name, count=2): json.loads(
            file.read_text()
        )
        for file in folder.rglob("checks.json")
    }


def faults(checks):
    return [check for check in checks if check["status"] in ("FAILURE", "WARNING")]


def passed(checks):
    return not faults(checks) and any(check["status"] == "SUCCESS" for check in checks)


@pytest.mark.parametrize(
    ("revision", "upstream"),
    [(OLD, None), (NEW, None), (OLD, NEW), (NEW, NEW), (OLD, OLD)],
    ids=lambda value: value or "direct",
)
def test_server_scenarios(revision, upstream, start_server, start_hub, tmp_path):
    required = required_scenarios(revision, "server")
    if upstream is None:
        served = start_server(HERE / "server.py")
    else:
        fixture = entry([*MCPYARD, "run", HERE / "server.py"], prefix="", protocol=upstream)
        served = start_hub({"fixture": fixture}, "--no-auth")
        served.wait_for("fixture: ready")

    found = run_suite(tmp_path / "out", "server", "--url", served.url, "--requirements", revision)

    # This one needs a server that hangs up in mid-call on purpose, which ours has no reason to do.
    found.pop("server-sse-polling", None)
    assert {name: faults(checks) for name, checks in found.items() if faults(checks)} == {}
    assert sum(passed(found[name]) for name in required) == REQUIRED_OF_SERVERS[revision]
    tasks = sum(passed(checks) for name, checks in found.items() if name.startswith("tasks-"))
    assert tasks == (TASK_SCENARIOS if revision == NEW else 0)


@pytest.fixture
def loopback_only():
    """In client mode the suite listens on every interface, so it gets a network of its own."""
    if not (shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("needs `unshare` and `ip`, from util-linux and iproute2")
    unshare = ["unshare", "--net"] if os.geteuid() == 0 else ["unshare", "--net", "--map-root-user"]
    wrapper = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("this system does not allow network namespaces")
    return wrapper


def run_client(folder, wrapper, *words):
    """The suite starts all its clients at once, and times some, so a lock makes them take turns."""
    command = shlex.join(["flock", str(folder / "turn"), sys.executable, str(HERE / "client.py")])
    words = ["client", "--command", command, "--timeout", str(CLIENT_SECONDS * 1000), *words]
    return run_suite(folder / "out", *words, wrapper=wrapper)


@pytest.mark.timeout(CLIENT_SECONDS + 30)
@pytest.mark.parametrize("revision", [OLD, NEW])
def test_client_scenarios(revision, loopback_only, tmp_path):
    required = [name.removeprefix("auth/") for name in required_scenarios(revision, "client")]

    found = run_client(tmp_path, loopback_only, "--requirements", revision)

    found = {name: checks for name, checks in found.items() if name not in NOT_SUPPORTED}
    assert {name: faults(checks) for name, checks in found.items() if faults(checks)} == {}
    assert sum(passed(found[name]) for name in required) == REQUIRED_OF_CLIENTS[revision]
    assert [name for name in OPTIONAL_OF_CLIENTS if not passed(found[name])] == []


@pytest.mark.parametrize("scenario", ["metadata-backcompat", "endpoint-fallback"])
def test_client_scenarios_of_the_first_revision_with_oauth(scenario, loopback_only, tmp_path):
    words = "--scenario", f"auth/2025-03-26-oauth-{scenario}", "--spec-version", "2025-03-26"

    (checks,) = run_client(tmp_path, loopback_only, *words).values()

    assert faults(checks) == []
    assert passed(checks)
