"""Starting hubs for a whole module, and driving other people's clients through a list of steps."""

import json
import subprocess
from contextlib import contextmanager

from tests.support import peers
from tests.support.programs import AUTH, MCPYARD, Hub

PROGRAMS = peers.SCRIPTS / "programs"
FORM = {"name": "Juniper"}
MODEL_REPLY = "Forty-two, says the model."
# Several interpreters may be starting at once on few cores.
SLOW_START = 100


@contextmanager
def ready_hub(tmp_path_factory, servers):
    """It has a home of its own, as it outlives each test's."""
    folder = tmp_path_factory.mktemp("hub")
    servers = {key: {**server, "startTimeout": SLOW_START} for key, server in servers.items()}
    with Hub(folder, servers, env={"MCPYARD_HOME": str(folder / "home")}) as hub:
        for key in servers:
            hub.wait_for(f"{key}: (ready|failed)")
        assert ": failed" not in hub.output, hub.output
        yield hub


def json_from(argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, timeout=SLOW_START, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def _drive(argv, steps, **plan):
    """What the client saw: its `protocol`, and under each step's label what that step gave.

    A step is the name of a method of the Python SDK, and its arguments. To the result are added
    the `questions` that were asked and the `progress` that was reported while it ran.
    """
    plan |= {"steps": steps, "form": FORM, "reply": MODEL_REPLY}
    return json_from([*argv, json.dumps(plan)])


def python_client(hub, way, steps):
    """`way` is `auto` or `legacy` for version 2 of the SDK, and `sse` or `http` for version 1."""
    python = peers.python_program("sdk1" if way in ("sse", "http") else "sdk2")
    url = hub.origin + ("/sse" if way == "sse" else "/mcp")
    return _drive([*python, PROGRAMS / "sdk_client.py"], steps, way=way, url=url, headers=AUTH)


def typescript_client(config, steps, roots=None):
    """It launches a private hub on stdio, as an editor would."""
    return _drive(
        [*peers.node(), PROGRAMS / "sdk_client.cjs"],
        steps,
        modules=peers.node_environment()["NODE_PATH"],
        command=[*MCPYARD, "serve", str(config), "--stdio"],
        home=str(config.with_suffix(".home")),
        servers=list(json.loads(config.read_text())["mcpServers"]),
        roots=roots,
    )


def text_of(result):
    assert not result.get("isError"), result
    return "\n".join(block["text"] for block in result["content"] if block["type"] == "text")
