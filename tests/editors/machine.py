"""A user's machine: a home, two projects, one real client, and mcpyard."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.editors.model import serving
from tests.editors.namespace import UNSHARE, namespace
from tests.editors.window import SLOW_START, Window
from tests.support import peers

PROGRAMS = peers.PEERS / "editors" / "node_modules" / ".bin"
_PATH = [PROGRAMS, peers.PEERS / "node" / "bin", Path(sys.executable).parent, "/usr/bin", "/bin"]


def probe(label, *arguments):
    return [
        sys.executable,
        "-I",
        str(Path(__file__).with_name("probe.py")),
        label,
        *map(str, arguments),
    ]


class Machine:
    def __init__(self, folder, client, enter, model, started):
        self._started = started
        self.folder, self.client, self._enter, self._model = folder, client, enter, model
        self.home, self.a, self.b = folder / "user", folder / "work" / "a", folder / "work" / "b"
        self.config = self.home / ".config" / "mcpyard" / "mcp.json"
        for made in (self.home, self.a, self.b):
            made.mkdir(parents=True)
        self.variables = {
            "HOME": str(self.home),
            # Chromium makes a socket there, and the test's folder is too long for a socket's name.
            "TMPDIR": started.enter_context(tempfile.TemporaryDirectory()),
            "PATH": ":".join(map(str, _PATH)),
            "LANG": "C.UTF-8",
            "TERM": "xterm-256color",
            "DO_NOT_TRACK": "1",
            **client.prepare(self.home, model.url),
        }
        # Copilot CLI unpacks 240 MB there, which pytest would keep with the test's folder.
        self.variables["COPILOT_CACHE_HOME"] = self.variables["TMPDIR"]
        git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
        for project in (self.a, self.b):
            (project / "readme.txt").write_text(f"The file of {project.name}.")
            for words in (["init"], ["add", "."], ["commit", "-m", f"Begin {project.name}"]):
                self.run(*git, *words, cwd=project)

    def start(self, argv, cwd=None, variables=None, **options):
        """In the namespace, with no variable of the test's own. It ends with the machine."""
        cwd = cwd or self.home
        process = subprocess.Popen(
            [*self._enter, f"--wdns={cwd}", *map(str, argv)],
            env={**self.variables, "PWD": str(cwd), **(variables or {})},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            text=True,
            **options,
        )
        return self._started.enter_context(process)

    def run(self, *argv, cwd=None):
        process = self.start(argv, cwd, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        output, errors = process.communicate(timeout=SLOW_START)
        assert process.returncode == 0, f"{argv}:\n{output}{errors}"
        return output

    def mcpyard(self, *words, cwd=None):
        return self.run("mcpyard", *words, cwd=cwd)

    def serve(self, variables=None):
        """Starts the user's hub by hand, and gives its URL."""
        hub = self.start(["mcpyard", "serve"], variables=variables, stderr=subprocess.PIPE)
        lines = []
        for line in hub.stderr:
            if found := re.search(r"serving at (\S+/mcp)", line):
                threading.Thread(target=hub.stderr.read, daemon=True).start()
                return found[1]
            lines.append(line)
        pytest.fail("".join(lines))

    def add(self, server, argv, env=None, **keys):
        """Gives the client a server of the user's, and allows its tools."""
        self.client.add(self.home, server, self.client.stdio(list(map(str, argv)), env) | keys)
        self.client.allow(self.home, server)

    def open(self, project, *flags, **variables):
        conversation = self._model.new_conversation()
        argv = [*self.client.argv(self.home, conversation.prompt), *flags]
        output = self.folder / f"window-{len(self._model.conversations)}.log"
        with output.open("w") as log:
            process = self.start(argv, project, variables, stdout=log, stderr=log)
        return Window(self.client, conversation, process, output)

    def move_to_the_hub(self):
        self.mcpyard("import")
        self.mcpyard("install", self.client.name, "--replace")

    def audit(self, kind="tool"):
        lines = self.mcpyard("audit", "--json", "--kind", kind).splitlines()
        return list(map(json.loads, lines))

    def called_through_the_hub(self):
        """A comparison would also pass if `install` had left the entries as they were."""
        self.mcpyard("stop")  # Which writes the last records.
        records = self.audit()
        assert {record["client"] for record in records} <= {self.client.client_info}
        return list({record["id"]: record["name"] for record in records}.values())  # Not rounds.


@contextmanager
def new_machine(folder, client):
    if not (PROGRAMS / client.command[0]).exists():
        pytest.skip(f"{client} is not installed; run `make peers`")
    if not all(map(shutil.which, ["unshare", "nsenter", "ip", "git"])):
        pytest.skip("needs util-linux, iproute2 and git")
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("this system does not allow network and process namespaces")
    # The namespace ends before `started` waits for what ran in it.
    with ExitStack() as started, namespace() as (enter, listener), serving(listener) as model:
        yield Machine(folder, client, enter, model, started)
