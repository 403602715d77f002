"""Starting the programs that are measured."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).parent
PEERS = HERE.parent / ".peers"
SOURCE = HERE.parent / "src"
SERVERS = HERE / "servers"
RAW_ECHO = [sys.executable, "-S", str(SERVERS / "echo_raw.py")]
TOKEN = "benchmark"
AUTHORIZATION = f"Authorization: Bearer {TOKEN}"
# The peers were compiled when they were installed, so a checkout must be allowed the same.
ENVIRONMENT = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def entry(argv, **keys):
    return {"command": argv[0], "args": argv[1:], **keys}


@contextmanager
def listening(argv, port, env=None):
    """Yields the process, once it takes connections."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, argv)), env=ENVIRONMENT | (env or {}), **quiet) as process:
        try:
            deadline = time.monotonic() + 60
            while process.poll() is None and time.monotonic() < deadline:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.005)
            else:
                raise SystemExit(f"{argv} did not start. Are the peers installed (`make peers`)?")
            yield process
        finally:
            process.terminate()
            try:
                process.wait(20)
            finally:
                process.kill()


@contextmanager
def hub(servers, home=None, **settings):
    """Yields the process and its URL."""
    with tempfile.TemporaryDirectory() as scratch:
        config, port = Path(scratch, "mcp.json"), free_port()
        config.write_text(json.dumps({"mcpServers": servers, **settings}))
        argv = [sys.executable, "-m", "mcpyard", "serve", config, "--port", port]
        env = {"MCPYARD_HOME": home or scratch, "MCPYARD_TOKEN": TOKEN}
        with listening(argv, port, env) as process:
            yield process, f"http://127.0.0.1:{port}/mcp"


def children_of(pid):
    files = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for file in files for child in file.read_text().split()]
