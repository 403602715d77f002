import json
import os
import subprocess

import pytest

from tests.setup.files import PATHS, argv_of, client_file, env_of, mode, put, servers_in

A = {"command": "a"}
OLD_CLINE = (
    ".config/Code/User/globalStorage/saoudrizwan.claude-dev/settings/cline_mcp_settings.json"
)
ZED = """\
// Zed settings
{
\t"theme": "Dark", /* "context_servers": {} */
\t"context_servers": {
\t\t// The first.
\t\t"a": {"command": "a"}, // Handy.
\t\t"b": {"url": "https://b/*", "headers": {"Authorization": "c"}},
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


@pytest.mark.parametrize("client", PATHS)
def test_a_client_without_a_file_gets_one_until_undone(run, user, home, client):
    run("install", client)
    path = user / PATHS[client]
    entry = servers_in(path, client)["mcpyard"]
    assert argv_of(entry)[-1] == "connect"
    assert env_of(entry)["MCPYARD_HOME"] == str(home)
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
    assert "Still started by Cursor: a." in output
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
    assert all("connect" in entry["args"] for entry in servers_in(path, client).values())
    for comment in ("The first.", "Trusted." if client == "codex" else "Handy."):
        assert comment in path.read_text()
    put(path, path.read_text().replace('"Dark"', '"New"').replace('"m"', '"New"'))
    assert "Restored: a" in run("install", client, "--undo").stdout
    assert servers_in(path, client) == before
    assert '"New"' in path.read_text()


def test_a_large_file_of_claude_code_keeps_its_other_state(run, user):
    projects = {"/shop": {"mcpServers": {"a": A}, "history": [{"text": '"}// ' * 40}] * 20_000}}
    path = put(user / PATHS["claude-code"], {"projects": projects})
    run("import")
    run("install", "claude-code", "--replace")
    document = json.loads(path.read_text())
    assert list(document["mcpServers"]) == ["mcpyard"]
    assert document["projects"]["/shop"]["history"] == projects["/shop"]["history"]
    assert document["projects"]["/shop"]["mcpServers"]["a"]["args"][-2:] == ["--server", "a"]


def test_an_entry_that_is_there_is_brought_up_to_date(run, user):
    old = {"command": "uvx", "args": ["mcpyard", "connect", "-v"], "env": {"A": "1"}, "trust": True}
    path = client_file(user, "gemini", {"hub": old})
    run("install", "gemini")
    [(name, entry)] = servers_in(path, "gemini").items()
    assert (name, entry["args"][-2:], entry["trust"]) == ("hub", ["connect", "-v"], True)
    assert entry["env"].keys() == {"A", "MCPYARD_HOME", "MCPYARD_CLIENT", "MCPYARD_CLIENT_FILE"}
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


def test_a_bundle_is_chosen_kept_changed_and_dropped(run, user):
    def options(*flags):
        run("install", "cursor", *flags)
        words = servers_in(user / PATHS["cursor"], "cursor")["mcpyard"]["args"]
        return words[words.index("connect") + 1 :]

    assert options("--bundle", "work") == options() == ["--bundle", "work"]
    assert options("--bundle", "play") == ["--bundle", "play"]
    assert options("--bundle", "") == []
    assert "no bundle's name" in run("install", "cursor", "--bundle", "a b", status=2).stderr


@pytest.mark.parametrize(
    ("client", "key", "passed"),
    [
        ("codex", "env_vars", ["GITHUB_TOKEN", "KEPT", "REGION", "MAYBE"]),
        ("gemini", "env", ["GITHUB_TOKEN", "REGION", "MAYBE"]),
        ("copilot", "env", []),
        ("claude-code", "env", []),
    ],
)
def test_a_client_that_filters_variables_is_told_which_to_pass(
    run, user, home, client, key, passed
):
    env = {"TOKEN": "${GITHUB_TOKEN}", "OTHER": "${KEPT}", "PATH": "/bin:${PATH}"}
    entry = A | {"env": env, "args": ["${TOKEN}", "${REGION}"], "passEnv": ["MAYBE"]}
    put(home / "mcp.json", {"mcpServers": {"a": entry}})
    put(home / ".env", "KEPT=1\n")
    run("install", client)
    names = servers_in(user / PATHS[client], client)["mcpyard"][key]
    assert {name for name in names if not name.startswith("MCPYARD_")} == set(passed)


@pytest.mark.parametrize(
    ("client", "there", "file"),
    [
        ("cline", OLD_CLINE, OLD_CLINE),
        ("windsurf", ".config/devin/other.json", ".config/devin/mcp_config.json"),
        ("opencode", ".config/opencode/opencode.jsonc", ".config/opencode/opencode.jsonc"),
    ],
)
def test_the_file_is_the_one_that_this_version_of_the_client_reads(run, user, client, there, file):
    put(user / there, "{}")
    assert json.loads(run("install", client, "--json").stdout)["file"] == str(user / file)


def test_entries_come_back_after_the_client_has_moved_its_file(run, user):
    old = put(user / OLD_CLINE, {"mcpServers": {"a": A}})
    run("import")
    run("install", "cline", "--replace")
    new = put(user / PATHS["cline"], json.dumps(json.loads(old.read_text())))
    run("install", "cline", "--undo")
    assert servers_in(new, "cline") == {"a": A}
