import json
import os
import subprocess
import tomllib

import json5
import pytest

from mcpyard import Client
from tests.setup.files import PATHS, SECTIONS, client_file, mode, put
from tests.support.programs import mcpyard, scripted

A = {"command": "a"}
ZED = """\
// Zed settings
{
\t"theme": "Dark", /* "context_servers": {} */
\t"context_servers": {
\t\t// The first.
\t\t"a": {"command": "a"}, // Handy.
\t\t"b": {"url": "https://b/*"},
\t},
}
"""
CODEX = """\
model = "m"  # Mine.

# The first.
[mcp_servers.a]
command = "a"

[mcp_servers.a.env]
K = "v"

# Trusted.
[projects."/shop"]
trust_level = "trusted"
"""


def servers_in(path, client):
    text = path.read_text(encoding="utf-8-sig")
    document = tomllib.loads(text) if client == "codex" else json5.loads(text)
    return document.get(SECTIONS.get(client, "mcpServers"), {})


@pytest.mark.parametrize("client", PATHS)
def test_a_client_without_a_file_gets_one_until_undone(run, user, home, client):
    run("install", client)
    path = user / PATHS[client]
    entry = servers_in(path, client)["mcpyard"]
    assert entry["args"][-1] == "connect"
    assert entry["env"]["MCPYARD_HOME"] == str(home)
    assert mode(path) == 0o600
    run("install", client, "--undo")
    assert not path.exists()


def test_the_command_runs_from_a_bare_environment(run, user, monkeypatch):
    monkeypatch.setenv("PATH", "/opt/node/bin:.:/usr/bin::/opt/node/bin")
    entry = json.loads(run("install", "cherry-studio").stdout)["mcpServers"]["mcpyard"]
    assert entry["env"]["PATH"] == "/opt/node/bin:/usr/bin"
    assert os.path.isabs(entry["command"])
    argv = [entry["command"], *entry["args"][:-1], "--version"]
    assert subprocess.check_output(argv, env={}).startswith(b"mcpyard")


@pytest.mark.parametrize(("client", "text"), [("zed", ZED), ("codex", CODEX)])
@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_only_the_entry_changes(run, user, tmp_path, client, text, mark, newline):
    original = (mark + text.replace("\n", newline)).encode()
    target = put(tmp_path / "dotfiles" / "file", original)
    target.chmod(0o640)
    path = user / PATHS[client]
    path.parent.mkdir(parents=True)
    path.symlink_to(target)

    report = json.loads(run("install", client, "--json").stdout)
    written = target.read_bytes()
    lines = iter(written.splitlines(True))
    assert all(line in lines for line in original.splitlines(True))
    assert written.count(b"\n") == written.count(newline.encode())
    assert "mcpyard" in servers_in(path, client)
    assert (path.is_symlink(), mode(target)) == (True, 0o640)
    [backup] = path.parent.glob("*.bak")
    assert (str(backup), backup.read_bytes(), mode(backup)) == (report["backup"], original, 0o600)

    assert "already has the hub" in run("install", client).stdout
    assert target.read_bytes() == written
    run("install", client, "--undo")
    assert target.read_bytes() == original
    assert "does not have the hub" in run("install", client, "--undo").stdout


def test_old_entries_stay_and_the_user_is_told(run, user):
    client_file(user, "cursor", {"a": A})
    run("import")
    path = client_file(user, "cursor", {"a": A, "b": {"command": "b"}})
    output = run("install", "cursor").stdout
    assert "twice: a." in output
    assert "--replace" in output
    assert "left as they are: b." in output
    assert list(servers_in(path, "cursor")) == ["a", "b", "mcpyard"]


@pytest.mark.parametrize(("client", "text"), [("zed", ZED), ("codex", CODEX)])
def test_replaced_entries_come_back_even_after_other_edits(run, user, client, text):
    path = put(user / PATHS[client], text)
    before = servers_in(path, client)
    run("import")
    run("install", client)
    run("install", client, "--replace")
    assert list(servers_in(path, client)) == ["mcpyard"]
    for comment in ("The first.", "Trusted." if client == "codex" else "Handy."):
        assert comment in path.read_text()
    put(path, path.read_text().replace('"Dark"', '"New"').replace('"m"', '"New"'))
    assert "Restored: a" in run("install", client, "--undo").stdout
    assert servers_in(path, client) == before
    assert '"New"' in path.read_text()


def test_replace_keeps_what_the_hub_cannot_do_as_well(run, user):
    servers = {
        "fine": A,
        "asks": A | {"env": {"KEY": "${input:key}"}},
        "signs-in": {"url": "https://a", "oauth": {"clientId": "b"}},
        "off": {"command": "b"},
        "fewer": {"command": "c"},
    }
    path = client_file(user, "vscode", servers)
    stricter = {
        "off": {"command": "b", "disabled": True},
        "fewer": {"command": "c", "disabledTools": ["t"]},
    }
    client_file(user, "windsurf", stricter)
    run("import")
    report = json.loads(run("install", "vscode", "--replace", "--json").stdout)
    assert report["removed"] == ["fine"]
    assert [*report["kept"], "mcpyard"] == list(servers_in(path, "vscode"))
    assert len(report["kept"]) == 4


def test_a_large_file_of_claude_code_keeps_its_other_state(run, user):
    projects = {"/shop": {"mcpServers": {"a": A}, "history": [{"text": '"}// ' * 40}] * 20_000}}
    path = put(user / PATHS["claude-code"], {"projects": projects})
    run("import")
    run("install", "claude-code", "--replace")
    document = json.loads(path.read_text())
    assert list(document["mcpServers"]) == ["mcpyard"]
    assert document["projects"] == {"/shop": projects["/shop"] | {"mcpServers": {}}}


def test_an_entry_that_is_there_is_brought_up_to_date(run, user):
    old = {"command": "uvx", "args": ["mcpyard", "connect", "-v"], "env": {"A": "1"}, "trust": True}
    path = client_file(user, "gemini", {"hub": old})
    run("install", "gemini")
    [(name, entry)] = servers_in(path, "gemini").items()
    assert (name, entry["args"][-2:], entry["trust"]) == ("hub", ["connect", "-v"], True)
    assert entry["env"].keys() == {"A", "PATH", "MCPYARD_HOME"}
    run("install", "gemini", "--undo")
    assert servers_in(path, "gemini") == {}


def test_the_variables_of_a_sign_in_count_and_an_unset_one_stops_nothing(run, home, monkeypatch):
    monkeypatch.setenv("CLIENT_SECRET", "hunter2")
    oauth = {"clientId": "a", "clientSecret": "${CLIENT_SECRET}"}
    servers = {
        "a": {"url": "https://a.example/mcp", "oauth": oauth},
        "b": {"command": "b", "sandbox": {"read": ["${UNSET}"]}},
    }
    put(home / "mcp.json", {"mcpServers": servers})
    assert "use CLIENT_SECRET from this shell" in run("install", "cursor").output


def test_variables_that_only_the_shell_has_are_pointed_out(run, monkeypatch):
    monkeypatch.setenv("API_KEY", "hunter2")
    run("add", "a", "-e", "KEY=${API_KEY}", "--", "a")
    output = run("install", "claude-desktop").output
    assert "use API_KEY from this shell" in output
    assert "hunter2" not in output


@pytest.mark.parametrize(
    ("text", "permissions", "words"),
    [
        ('{"mcpServers": {', 0o600, "not valid JSON"),
        ('{"mcpServers": []}', 0o600, "must be an object"),
        ('{"mcpServers": {"mcpyard": {"command": "a"}}}', 0o600, "is not the hub"),
        ("{}", 0o444, "read-only"),
    ],
)
def test_a_file_that_cannot_be_edited_is_left_alone(run, user, text, permissions, words):
    path = put(user / PATHS["cursor"], text)
    path.chmod(permissions)
    assert words in run("install", "cursor", status=1).stderr
    assert path.read_text() == text
    assert list(path.parent.iterdir()) == [path]


async def test_an_editor_reaches_its_old_servers_by_the_new_entry(run, user, cleanup):
    path = client_file(user, "cursor", {"old": scripted()})
    run("import")
    run("install", "cursor", "--replace")
    [entry] = servers_in(path, "cursor").values()
    cleanup.callback(mcpyard, "stop")
    async with Client([entry["command"], *entry["args"]], env=entry["env"]) as client:
        assert "old__pid" in [tool.name for tool in await client.list_tools()]
