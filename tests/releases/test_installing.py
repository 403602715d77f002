"""Installed outside the checkout, as users install it."""

import json
import os
import re
import shlex
import subprocess
import sys
import urllib.request

import pytest

from tests.support import peers
from tests.support.programs import ROOT, TOKEN, Served, write_config

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


class Installation:
    def __init__(self, folder):
        self.folder = folder
        (self.uv,) = peers.python_program("uv", "uv")
        self.env = os.environ | {
            "PATH": f"{os.path.dirname(self.uv)}{os.pathsep}{os.environ['PATH']}",
            "UV_CONSTRAINT": str(ROOT / "constraints.txt"),
            "UV_NATIVE_TLS": "1",
            "MCPYARD_TOKEN": TOKEN,
        }
        self.program = folder / "venv/bin/mcpyard"
        self.run(self.uv, "venv", "--python", sys.executable, "venv")

    def run(self, *argv, status=0, **env):
        done = subprocess.run(
            argv, capture_output=True, text=True, cwd=self.folder, env=self.env | env
        )
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    def install(self, requirement):
        self.run(self.uv, "pip", "install", "--python", "venv", requirement)

    def serve(self, **top_level):
        config = write_config(self.folder, {"system": {"builtin": "system"}}, **top_level)
        argv = [self.program, "serve", config, "--port", 0]
        return Served(argv, env=self.env, cwd=self.folder)

    def check(self, hub):
        assert "venv" in self.run(self.program, "call", "list_files", "directory_path=.")
        self.run(self.program, "token", "create", "stored")
        for path in ("/", "/inspector/main.js"):
            with urllib.request.urlopen(hub.origin + path) as response:
                assert response.read()
        assert json.loads(self.run(self.program, "schema"))["properties"]
        assert list(self.folder.glob("venv/lib/*/*/mcpyard/store/migrations/versions/v0001_*.py"))


def test_from_a_wheel_and_then_with_the_extra_that_it_asks_for(tmp_path):
    here = Installation(tmp_path)
    here.run(here.uv, "build", "--out-dir", "dist", ROOT)  # The wheel is built from the sdist.
    here.install(next(tmp_path.glob("dist/*.whl")))
    with here.serve() as hub:
        here.check(hub)

    def advice():
        return here.run(here.program, "token", "list", status=1, MCPYARD_DATABASE_URL="mysql://")

    here.run(*shlex.split(re.search(r"Run: (.*\[postgres\].*)", advice())[1]))
    assert "must be like postgresql://" in advice()


def test_from_a_git_url_with_all_extras(tmp_path):
    here = Installation(tmp_path)
    here.install(f"mcpyard[all] @ git+{ROOT.as_uri()}")
    agents = {"models": {"m": {"model": "m", "apiKey": "k"}}, "agents": {"a": {"model": "m"}}}
    with here.serve(**agents) as hub:
        here.check(hub)
        assert "agents__a" in here.run(here.program, "list")
    assert "extra" not in hub.output
