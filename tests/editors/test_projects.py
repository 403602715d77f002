"""What a client had for one project stays in that project."""

import re

import pytest

from tests.editors.clients import CLAUDE_CODE, CODEX, GEMINI, OPENCODE, merge_into
from tests.editors.machine import probe
from tests.support import peers


def in_each_project(machine, server, variable):
    seen = {}
    for project in (machine.a, machine.b):
        with machine.open(project) as window:
            result = window.call(server, "whoami", text=variable)
            seen[project.name] = {"tools": window.tools, "result": result}
    return seen


@pytest.mark.parametrize("client", [CLAUDE_CODE], ids=str)
def test_two_projects_each_have_a_server_of_one_name(machine, client):
    for project, stage in [(machine.a, "production"), (machine.b, "staging")]:
        words = ["db", "--scope", "local", "--env", f"DB_KEY={stage}-key", "--", *probe(stage)]
        machine.run("claude", "mcp", "add", *words, cwd=project)
    machine.run("claude", "mcp", "add", "deploy", "--", *probe("deploy"), cwd=machine.a)
    client.allow(machine.home, "db")

    direct = in_each_project(machine, "db", "DB_KEY")

    assert re.search("label=production .* DB_KEY=production-key", direct["a"]["result"])
    assert re.search("label=staging .* DB_KEY=staging-key", direct["b"]["result"])
    assert ["mcp__deploy__drop" in direct[name]["tools"] for name in "ab"] == [True, False]

    machine.move_to_the_hub()

    assert in_each_project(machine, "db", "DB_KEY") == direct
    assert len(machine.called_through_the_hub()) == 2


@pytest.mark.parametrize("client", [CODEX], ids=str)
def test_a_project_only_switches_a_server_off(machine, client):
    machine.add("prod", probe("prod"), {"STAGE": "live"})
    machine.add("docs", probe("docs"))  # With no server at all, Codex omits its resource tools.
    trusted = {str(project): {"trust_level": "trusted"} for project in (machine.a, machine.b)}
    merge_into(machine.home / client.file, {"projects": trusted})
    client.add(machine.a, "prod", {"enabled": False})

    direct = in_each_project(machine, "prod", "STAGE")

    assert ["mcp__prod.whoami" in direct[name]["tools"] for name in "ab"] == [False, True]
    assert ["STAGE=live" in direct[name]["result"] for name in "ab"] == [False, True]

    machine.move_to_the_hub()

    assert in_each_project(machine, "prod", "STAGE") == direct
    assert machine.called_through_the_hub() == ["prod__whoami"]


@pytest.mark.parametrize("client", [CLAUDE_CODE, GEMINI, OPENCODE], ids=str)
def test_roots_narrow_the_filesystem_server_from_its_first_call(machine):
    machine.add("files", peers.filesystem(machine.a.parent))

    def read_both():
        with machine.open(machine.a) as window:
            paths = [str(project / "readme.txt") for project in (machine.b, machine.a)]
            return [window.call("files", "read_text_file", path=path) for path in paths]

    other, own = direct = read_both()

    assert "Access denied" in other
    assert "The file of a." in own

    machine.move_to_the_hub()

    assert read_both() == direct
    # Now its catalogue is stored, so the call itself starts the server.
    assert read_both() == direct
    assert machine.called_through_the_hub() == ["files__read_text_file"] * 4
