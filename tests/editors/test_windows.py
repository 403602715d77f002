"""Two windows in one project share no state, and each is asked only its own questions."""

import pytest

from tests.editors.clients import CLAUDE_CODE
from tests.editors.machine import probe
from tests.support import peers

pytestmark = pytest.mark.parametrize("client", [CLAUDE_CODE], ids=str)


def test_each_window_has_its_own_page(machine):
    flags = ["--headless", "--isolated", "--no-sandbox"]  # In the namespace the user is root.
    flags += ["--executable-path", peers.system_program("chromium")]
    machine.add("browser", [*peers.node_program("playwright-mcp"), *flags])

    def browse():
        with machine.open(machine.a) as first, machine.open(machine.a) as second:
            for window, name in [(first, "first"), (second, "second")]:
                window.call("browser", "browser_navigate", url=f"data:text/html,The {name} page")
            script = "() => document.body.innerText"
            return [w.call("browser", "browser_evaluate", function=script) for w in (first, second)]

    direct = browse()

    assert ["The first page" in page for page in direct] == [True, False]
    assert ["The second page" in page for page in direct] == [False, True]

    machine.move_to_the_hub()

    assert browse() == direct
    assert len(machine.called_through_the_hub()) == 4


def test_a_question_goes_to_the_window_whose_call_asks(machine, client):
    machine.add("db", probe("db"))
    client.answer_questions(machine.home)

    def ask_while_the_other_waits():
        with (
            machine.open(machine.a, WINDOW="careless", ACTION="accept") as careless,
            machine.open(machine.a, WINDOW="careful", ACTION="decline") as careful,
        ):
            with careless.holding("db"):
                refused = careful.call("db", "ask", text="Drop the table?")
            return refused, careless.result(), careless.call("db", "ask", text="Go on?")

    refused, held, accepted = direct = ask_while_the_other_waits()

    assert "action=decline" in refused
    assert "Released." in held
    assert "action=accept text=careless" in accepted

    machine.move_to_the_hub()

    assert ask_while_the_other_waits() == direct
    assert set(machine.called_through_the_hub()) == {"db__ask", "db__hold"}
