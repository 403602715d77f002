"""Published programs, which `make peers` installs. A test that needs a missing one is skipped."""

import os
import shutil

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


def everything():
    return [*node_program("mcp-server-everything"), "stdio"]


def filesystem(folder):
    return [*node_program("mcp-server-filesystem"), str(folder)]


def git(repository):
    return [*python_program("sdk2", "mcp-server-git"), "--repository", str(repository)]


def system_program(name):
    return shutil.which(name) or pytest.skip(f"needs `{name}` on the PATH")
