"""Only the client's own time-outs end a call, and a server outlasts a long pause.

Nobody waits for minutes here. The hub runs under libfaketime, and its clocks are put forward.
"""

import os
from pathlib import Path

import pytest

from tests.editors.clients import CLAUDE_CODE, CODEX, merge_into
from tests.editors.machine import probe

TIMEOUTS = {
    CLAUDE_CODE: lambda seconds: {"timeout": seconds * 1000},
    CODEX: lambda seconds: {"tool_timeout_sec": seconds},
}

pytestmark = pytest.mark.parametrize("client", TIMEOUTS, ids=str)


class HubClock:
    def __init__(self, machine):
        self._machine, self._file, self._minutes = machine, machine.folder / "clock", 0
        self._file.write_text("+0")
        libraries = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
        self.variables = {
            "LD_PRELOAD": str(next(libraries, None) or pytest.skip("needs libfaketime")),
            "FAKETIME_TIMESTAMP_FILE": str(self._file),
            "FAKETIME_NO_CACHE": "1",
            "NO_FAKE_STAT": "1",
        }

    def advance(self, minutes):
        self._minutes += minutes
        draft = self._file.with_suffix(".new")
        draft.write_text(f"+{self._minutes}m")
        draft.replace(self._file)
        self._machine.mcpyard("status")  # It wakes the hub, whose timers are now due.


def test_long_calls_and_long_pauses(machine, client):
    machine.add("patient", probe("patient"), **TIMEOUTS[client](900))
    machine.add("hasty", probe("hasty"), **TIMEOUTS[client](2))
    never = machine.folder / "never"
    os.mkfifo(never)
    clock = HubClock(machine)

    def take_time(window, pass_minutes):
        seen = {"too long": window.call("hasty", "hold", text=str(never))}
        window.call("patient", "note", text="before")
        with window.holding("patient"):
            pass_minutes(14)
        seen["long"] = window.result()
        pass_minutes(16)
        return seen | {"notes": window.call("patient", "note", text="after")}

    with machine.open(machine.a) as window:
        direct = take_time(window, lambda minutes: None)

    assert "timed out" in direct["too long"]
    assert "Released." in direct["long"]
    assert "Notes: before, after." in direct["notes"]

    machine.move_to_the_hub()
    # A server that asks to be stopped when idle shows that the hub did see the time pass.
    machine.mcpyard("add", "brief", "--", *probe("brief"))
    merge_into(machine.config, {"mcpServers": {"brief": {"idleTimeout": 900}}})
    client.allow(machine.home, "mcpyard")
    machine.serve(clock.variables)

    with machine.open(machine.a) as window:
        window.call("mcpyard", "brief__note", text="before")
        assert take_time(window, clock.advance) == direct
        assert "Notes: after." in window.call("mcpyard", "brief__note", text="after")
    assert {"hasty__hold", "patient__hold"} <= set(machine.called_through_the_hub())
