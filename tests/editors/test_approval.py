"""A rule of the hub that asks, with nobody at the client to answer."""

import pytest

from tests.editors.clients import CLAUDE_CODE, CODEX, merge_into
from tests.editors.machine import probe


@pytest.mark.parametrize("client", [CLAUDE_CODE, CODEX], ids=str)
def test_a_question_that_nobody_saw_is_not_audited_as_the_denial_of_the_owner(machine):
    machine.add("db", probe("db"))
    machine.move_to_the_hub()
    merge_into(machine.config, {"policy": [{"match": "db__drop", "action": "ask"}]})

    with machine.open(machine.a) as window:
        result = window.call("db", "drop")

    assert "has not run: it waits for approval" in result
    assert machine.called_through_the_hub() == ["db__drop"]
    assert machine.audit("approval") == []  # It has a record for each decision.
