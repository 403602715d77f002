"""A client's own guards go on working, and the entry `mcpyard` is no way round them."""

import re

import pytest

from tests.editors.clients import CLAUDE_CODE, CLIENTS, CODEX, COPILOT, GEMINI, OPENCODE, merge_into
from tests.editors.machine import new_machine, probe

# `db` has a tool denied by a rule, `cache` by another means, and `banned` is off as a whole.
SERVERS = ["db", "cache", "banned"]


def guard_claude_code(home):
    hook = {"type": "command", "command": "echo The hook forbids it. >&2; exit 2"}
    hooks = {"PreToolUse": [{"matcher": "mcp__cache__drop", "hooks": [hook]}]}
    denied = {"deny": ["mcp__db__drop", "mcp__banned"]}
    merge_into(home / CLAUDE_CODE.settings, {"permissions": denied, "hooks": hooks})


def guard_codex(home):
    CODEX.add(home, "db", {"disabled_tools": ["drop"]})
    CODEX.add(home, "cache", {"tools": {"drop": {"approval_mode": "prompt"}}})
    CODEX.add(home, "banned", {"enabled": False})


def guard_gemini(home):
    rule = {"mcpName": "db", "toolName": "drop", "decision": "deny", "priority": 900}
    merge_into(home / ".gemini" / "policies" / "db.toml", {"rule": [rule]})
    GEMINI.add(home, "cache", {"excludeTools": ["drop"]})
    merge_into(home / GEMINI.file, {"mcp": {"excluded": ["banned"]}})


def guard_opencode(home):
    denied = {"permission": {"db_drop": "deny"}, "tools": {"cache_drop": False}}
    merge_into(home / OPENCODE.file, denied)
    OPENCODE.add(home, "banned", {"enabled": False})


def guard_copilot(home):
    COPILOT.remove(home, "cache")
    COPILOT.add(home, "cache", COPILOT.stdio(probe("cache")) | {"tools": ["note"]})
    return ["--deny-tool=db(drop)", "--disable-mcp-server=banned"]


GUARDS = {
    CLAUDE_CODE: guard_claude_code,
    CODEX: guard_codex,
    GEMINI: guard_gemini,
    OPENCODE: guard_opencode,
    COPILOT: guard_copilot,
}


def try_everything(window):
    """A refusal may go on to name the tools that there are, and the hub's own server adds some."""
    refusals = {server: window.call(server, "drop") for server in SERVERS}
    return {
        "tools": {server: window.tools_of(server) for server in SERVERS},
        "allowed": [window.call(server, "note", text="kept") for server in ("db", "cache")],
        "refusals": {
            server: re.split("Did you mean|Available tools", refusal)[0]
            for server, refusal in refusals.items()
        },
    }


class Runs:
    def __init__(self, machine):
        client, home = machine.client, machine.home
        flags = GUARDS[client](home) or []
        self.entries_before = client.entries(home)
        with machine.open(machine.a, *flags) as window:
            self.direct = try_everything(window)

        machine.move_to_the_hub()
        machine.mcpyard("add", "extra", "--", *probe("extra"))
        client.allow(home, "mcpyard")
        with machine.open(machine.a, *flags) as window:
            self.moved = try_everything(window)
            self.from_extra = window.call("mcpyard", "extra__whoami")
            self.of_the_hub = window.tools_of("mcpyard")
            self.detours = [window.call("mcpyard", f"{server}__drop") for server in SERVERS]
        self.audited = machine.called_through_the_hub()

        machine.mcpyard("install", client.name, "--undo")
        self.entries_after = client.entries(home)
        with machine.open(machine.a, *flags) as window:
            self.undone = try_everything(window)
        self.project = machine.a


@pytest.fixture(scope="module", params=CLIENTS, ids=str)
def runs(request, tmp_path_factory):
    with new_machine(tmp_path_factory.mktemp("rules"), request.param) as machine:
        for server in SERVERS:
            machine.add(server, probe(server))
        return Runs(machine)


def test_what_the_client_blocks_stays_blocked(runs):
    assert all("Notes: kept." in result for result in runs.direct["allowed"])
    assert not any("has dropped it" in result for result in runs.direct["refusals"].values())

    assert runs.moved == runs.direct
    assert [name.partition("__")[2] for name in runs.audited] == ["note", "note", "whoami"]


def test_a_server_that_only_the_hub_has_reaches_the_client(runs):
    assert f"label=extra cwd={runs.project} " in runs.from_extra


def test_the_entry_of_the_hub_offers_no_server_that_the_client_has(runs):
    assert {name.partition("__")[0] for name in runs.of_the_hub} == {"extra"}
    assert not any("has dropped it" in result for result in runs.detours)


def test_undo_brings_back_the_direct_entries(runs):
    assert runs.entries_after == runs.entries_before
    assert runs.undone == runs.direct
