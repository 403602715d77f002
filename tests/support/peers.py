"""Published programs, which `make peers` installs. A test that needs a missing one is skipped."""

import os

import pytest

from tests.support.programs import ROOT

PEERS = ROOT / ".peers"
SCRIPTS = ROOT / "tests" / "peers"


def _need(path):
    if not path.exists():
        pytest.skip(f"{path.relative_to(ROOT)} is not installed; run `make peers`")
    return str(path)


def python_program(environment, name="python"):
    return [_need(PEERS / environment / "bin" / name)]


def node():
    return [_need(PEERS / "node" / "bin" / "node")]


def node_program(name):
    return [*node(), _need(PEERS / "npm" / "node_modules" / ".bin" / name)]


def node_environment():
    """For programs that start `node` themselves, and scripts that load the installed packages."""
    modules = _need(PEERS / "npm" / "node_modules")
    return {**os.environ, "PATH": f"{PEERS}/node/bin:{os.environ['PATH']}", "NODE_PATH": modules}
