"""An edit that loosens a guard, or may be half written, waits until the file has been still."""

import json
import os

import pytest
import tomlkit

from mcpyard.config.changes import loosened
from mcpyard.config.load import read_config
from tests.audit.reading import newest
from tests.support.programs import MCPYARD, TOKEN, Served, mcpyard, scripted, write_config
from tests.support.wire import Http, stateless, text_of, tool

ALLOW, ASK, DENY = ({"match": f"s__{a}*", "action": a} for a in ("allow", "ask", "deny"))
RULE = '\n[[policy]]\nmatch = "s__mirror"\naction = "deny"\n'


def call(hub, name):
    with Http(hub.url) as http:
        return text_of(http.ask(stateless("tools/call", tool(name))))


def serving(path):
    return Served([*MCPYARD, "serve", path, "--port", "0"], env={"MCPYARD_TOKEN": TOKEN})


@pytest.mark.slow
def test_a_half_written_file_is_not_applied_and_a_finished_one_is(tmp_path, home, cleanup):
    home.mkdir()
    (home / ".env").write_text("KEY=1\n")
    first, second = (
        tomlkit.dumps({"mcpServers": {key: scripted({"env": {"A": "${KEY}"}})}}) for key in "st"
    )
    path = tmp_path / "mcp.toml"
    path.write_text(first + RULE + second)
    os.utime(path, (1, 1))
    hub = cleanup.enter_context(serving(path))
    pid = call(hub, "t__pid")

    for file, half, effect in [
        (path, first, r"loosen policy \(from rule 1 on\)"),
        (path, first + RULE, "drop mcpServers.t"),
        (home / ".env", "", "drop variables"),
    ]:
        file.write_text(half)
        hub.wait_for(f"An edit would {effect}")
        assert "is denied" in call(hub, "s__mirror")
        assert call(hub, "t__pid") == pid
        path.write_text(first + RULE + second)
    assert "loosens" not in hub.output

    (home / ".env").write_text("KEY=1\n")
    path.write_text(first + second)
    hub.wait_for(r"loosens: policy \(from rule 1 on\)\.\n(?s:.*)was reloaded")
    assert "is denied" not in call(hub, "s__mirror")
    assert call(hub, "t__pid") == pid
    assert newest(hub, "kind=admin")[0]["details"]["loosened"] == ["policy (from rule 1 on)"]


@pytest.mark.slow
def test_a_hub_does_not_start_on_a_half_written_file(tmp_path, cleanup):
    path = tmp_path / "mcp.toml"
    path.write_text(tomlkit.dumps({"mcpServers": {"s": scripted()}}))
    os.utime(path, (2**32, 2**32))  # However long the hub takes to start, the file is new to it.
    hub = serving(path)
    cleanup.callback(hub.stop)
    hub.wait_for("Waiting for its writer")
    path.write_text(path.read_text() + RULE)
    assert "is denied" in call(hub.__enter__(), "s__mirror")


def test_a_command_s_edit_does_not_wait(start_hub, home):
    home.mkdir()
    (home / "mcp.json").write_text(json.dumps({"mcpServers": {"s": scripted({"pin": True})}}))
    hub = start_hub(None)
    server = scripted()
    done = mcpyard("add", "--replace", "s", "--", server["command"], *server["args"])
    assert done.returncode == 0, done.stderr
    hub.wait_for("loosens: mcpServers.s.pin")
    assert "It waits" not in hub.output


def server(**keys):
    return {"servers": {"s": {"command": "x", **keys}}}


def agent(**keys):
    return {"agents": {"a": keys}}


def auth(*groups):
    return {"auth": {"issuer": "https://id.example", "grants": [{"group": g} for g in groups]}}


def compare(folder, *versions):
    paths = [
        write_config(folder, v.get("servers", {}), **{k: v[k] for k in v if k != "servers"})
        for v in versions
    ]
    return " ".join(loosened(*map(read_config, paths)))


@pytest.mark.parametrize(
    ("tight", "loose", "named"),
    [
        ({"policy": [ALLOW, DENY]}, {"policy": [ALLOW]}, "policy (from rule 2 on)"),
        ({"policy": [ASK, DENY]}, {"policy": [ALLOW, ASK, DENY]}, "policy"),
        ({"policy": [DENY, ALLOW]}, {"policy": [ALLOW, DENY]}, "policy"),
        ({"policy": [ASK | {"admin": True}]}, {"policy": [ASK]}, "policy"),
        ({"policy": [DENY]}, {"policy": [DENY | {"action": "ask"}]}, "policy"),
        ({"rateLimits": {"*": {"calls": 1}}}, {}, "rateLimits"),
        ({"rateLimits": {"*": {"calls": 1}}}, {"rateLimits": {"*": {"calls": 2}}}, "rateLimits"),
        ({"bundles": {"b": {"exclude": ["x"]}}}, {"bundles": {"b": {}}}, "bundles.b.exclude"),
        ({"bundles": {"b": {}}}, {"bundles": {"b": {"include": ["*"]}}}, "bundles.b.include"),
        ({"audit": {"strict": True}}, {}, "audit.strict"),
        ({}, {"audit": {"keepDays": 1}}, "audit.keepDays"),
        ({}, {"approvals": {"expiry": 9999}}, "approvals.expiry"),
        ({}, {"registry": {"publicReads": True}}, "registry.publicReads"),
        (auth("a"), auth("a", "b"), "auth.grants"),
        (agent(maxSteps=2), agent(), "agents.a.maxSteps"),
        (agent(sampling="deny"), agent(), "agents.a.sampling"),
        (server(pin=True), server(), "mcpServers.s.pin"),
        (server(disabled=True), server(), "mcpServers.s.disabled"),
        (server(sampling=False), server(), "mcpServers.s.sampling"),
        (server(), server(validate=False), "mcpServers.s.validate"),
        (server(), server(shared=True), "mcpServers.s.shared"),
        (server(roots=["a"]), server(roots=["a", "b"]), "mcpServers.s.roots"),
        (server(includeTools=["a"]), server(), "mcpServers.s.includeTools"),
        (server(tools={"t": {"disabled": True}}), server(), "mcpServers.s.tools.t.disabled"),
        (server(sandbox={}), server(), "mcpServers.s.sandbox"),
        (server(sandbox={}), server(sandbox={"write": ["."]}), "mcpServers.s.sandbox.write"),
    ],
)
def test_what_loosens_is_named_and_its_reverse_is_not(tmp_path, tight, loose, named):
    assert named in compare(tmp_path, tight, loose)
    assert compare(tmp_path, loose, tight) == ""


def test_additions_and_changes_to_what_guards_nothing_loosen_nothing(tmp_path):
    after = server(args=["a"], idleTimeout=5) | {"bundles": {"b": {"include": ["*"]}}}
    after["policy"] = [DENY | {"reason": "Reworded."}, ASK, ALLOW]
    assert compare(tmp_path, server() | {"policy": [DENY]}, after) == ""
