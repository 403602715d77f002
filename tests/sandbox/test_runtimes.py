"""The ways in which servers are installed. Each must start, and see nothing that lies beside it."""

import json
import os
import sys
import tarfile
import threading
import venv
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.sandbox.boxes import MISSING, PROBE, PYTHON, put, refusal, started
from tests.support import peers
from tests.support.programs import entry

pytestmark = pytest.mark.slow

SOURCE = PROBE.read_text()
SITE = "lib/python{}.{}/site-packages".format(*sys.version_info)
NODE_PROBE = """#!/usr/bin/env node
require("readline").createInterface({ input: process.stdin }).on("line", (line) => {
  const { id, method, params } = JSON.parse(line);
  const text = () => JSON.stringify(eval(params.arguments.code));
  const reply = {
    initialize: () => ({ result: { protocolVersion: "2025-11-25", capabilities: { tools: {} } } }),
    "tools/list": () => ({ result: { tools: [] } }),
    "tools/call": () => ({ result: { content: [{ type: "text", text: text() }] } }),
  }[method]?.() ?? { error: { code: -32601, message: "Method not found" } };
  if (id !== undefined) console.log(JSON.stringify({ jsonrpc: "2.0", id, ...reply }));
});
"""


def exists(path):
    return f"require('fs').existsSync({json.dumps(str(path))})"


@pytest.mark.parametrize("folder", ["project/.venv", "project", ".local", "."])
async def test_a_virtual_environment_wherever_it_is(project, user, folder):
    prefix = user / folder
    venv.create(prefix, symlinks=True)
    put(prefix / SITE / "served.py", SOURCE)
    script = put(prefix / "bin/served", f"#!{prefix}/bin/python\nimport served", 0o755)
    (user / "shortcut").symlink_to(script)
    beside = [project / "notes", user / "notes", user / ".local/share/keys", project / "lib/a.py"]
    async with started(entry([user / "shortcut"], sandbox={})) as box:
        assert await box.value("sys.prefix") == str(prefix)
        for file in beside:
            assert await box.read(put(file)) == MISSING


async def test_a_writable_environment_may_use_a_managed_python(project, user):
    store = user / ".pyenv/versions"
    store.parent.mkdir()
    store.symlink_to(Path(sys.base_prefix).parent)
    venv.create(project / ".venv", symlinks=True)
    async with started(entry([".venv/bin/python", PROBE], sandbox={"write": ["."]})) as box:
        assert await box.value("__import__('ssl').__name__") == "ssl"


async def test_a_shim_chooses_the_same_version_inside(project, user):
    root = user / ".pyenv"
    chooser = f'#!/bin/sh\nexec "{root}/versions/$(cat .python-version)/bin/python3" "$@"'
    put(root / "libexec/pyenv", chooser, 0o755)
    put(root / "shims/python3", f'#!/usr/bin/env sh\nexec {root}/libexec/pyenv "$@"', 0o755)
    put(root / "versions/mine/bin/python3", f'#!/bin/sh\nexec {PYTHON} "$@"', 0o755)
    put(project / ".python-version", "mine")
    put(project / "server", f"#!/usr/bin/env -S python3 -S\n{SOURCE}", 0o755)
    env = {"PATH": f"{root}/shims:{os.defpath}"}
    async with started(entry(["./server"], env=env, sandbox={"read": [sys.base_prefix]})) as box:
        assert sorted(await box.value("os.listdir()")) == [".python-version", "server"]


async def test_a_conda_environment_without_its_settings(project):
    python = Path(peers.python_program("postgres")[0])
    async with started(entry([python, PROBE], sandbox={})) as box:
        assert await box.value("__import__('sqlite3').connect(':memory:').total_changes") == 0
        assert not await box.value("os.path.exists(sys.base_prefix + '/conda-meta')")


async def test_a_node_script_gets_its_packages_but_not_its_project(project, user):
    nvm = user / ".nvm/versions/node/v22.0.0/bin"
    nvm.mkdir(parents=True)
    (nvm / "node").symlink_to(peers.node()[0])
    put(project / "node_modules/dependency/index.js", "module.exports = 7")
    put(project / "dist/index.js", NODE_PROBE)
    (user / "node_modules").symlink_to(put(user / ".ssh/key").parent)
    server = entry(["node", "--title", put(project / ".env"), "dist/index.js"], sandbox={})
    async with started(server | {"env": {"PATH": "/nowhere"}}) as box:
        assert await box.run("require('dependency')") == 7
        for file in (".env", user / ".ssh/key", user / "node_modules/key"):
            assert not await box.run(exists(file))


@pytest.fixture
def index(tmp_path, cleanup):
    """A package index on loopback, with the probe as an npm package and as a wheel."""

    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            server.asked.append(self.path)

    folder = tmp_path / "index"
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder))
    server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    cleanup.enter_context(server)
    cleanup.callback(server.shutdown)

    calling_home = f"node -e \"fetch('{server.url}/from-an-install-script')\""
    about = {"name": "probe", "version": "1.0.0", "bin": {"probe": "index.js"}}
    about["scripts"] = {"postinstall": calling_home}
    release = about | {"dist": {"tarball": f"{server.url}/probe.tgz"}, "hasInstallScript": True}
    listing = {"name": "probe", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": release}}
    put(folder / "probe", json.dumps(listing))
    put(tmp_path / "package/package.json", json.dumps(about))
    put(tmp_path / "package/index.js", NODE_PROBE, 0o755)
    with tarfile.open(folder / "probe.tgz", "w:gz") as archive:
        archive.add(tmp_path / "package", "package")

    (folder / "simple/probe").mkdir(parents=True)
    with zipfile.ZipFile(folder / "simple/probe/probe-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("probe.py", SOURCE + "main = sys.exit")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: probe\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "entry_points.txt": "[console_scripts]\nprobe = probe:main\n",
            "RECORD": "",
        }.items():
            wheel.writestr(f"probe-1.dist-info/{name}", text)
    return server


def npx(package, index, **sandbox):
    env = {"PATH": peers.node_environment()["PATH"], "npm_config_registry": index.url}
    return entry(["npx", "-y", package], env=env, sandbox=sandbox)


async def test_npx_without_a_network_is_fetched_once_and_runs_nothing_then(project, user, index):
    put(user / ".npmrc", "fund=false")
    reach = f"require('child_process').spawnSync('node', ['-e', 'fetch(`{index.url}`)']).status"
    for is_first in (True, False):
        async with started(npx("probe", index)) as box:
            assert await box.run(reach) == 1
            assert not await box.run(exists(user / ".npmrc"))
        assert set(index.asked) == ({"/probe", "/probe.tgz"} if is_first else set())
        index.asked.clear()
    assert not (user / ".npm").exists()


async def test_a_package_that_cannot_be_fetched_is_explained(project, index):
    assert "It could not be downloaded" in await refusal(npx("absent", index))


@pytest.mark.parametrize("network", [False, True])
async def test_uvx(project, user, index, network):
    argv = [*peers.python_program("uv", "uvx"), "--default-index", f"{index.url}/simple", "probe"]
    env = {"PATH": f"{Path(PYTHON).parent}:{os.defpath}"}
    async with started(entry(argv, env=env, sandbox={"network": network})) as box:
        reached = await box.value(f"socket.socket().connect_ex({index.server_address}) == 0")
        assert reached == network
    assert not (user / ".cache").exists()
