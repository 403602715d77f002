"""`mcpyard list`, `call`, `read` and `prompt`."""

import json
import os
import pty
import shlex
import subprocess

import pytest

from tests.support.programs import (
    KITCHEN,
    MCPYARD,
    OLD,
    TOKEN,
    kitchen,
    mcpyard,
    scripted_command,
    write_config,
)

ON_KITCHEN = ["--server", KITCHEN]


@pytest.mark.parametrize("kind", ["url", "command", "file", "config", "hub", "hub's url"])
def test_a_call_reaches_any_kind_of_target(kind, start_hub, start_server, tmp_path, monkeypatch):
    monkeypatch.setenv("MCPYARD_TOKEN", TOKEN)
    targets = {
        "url": lambda: start_server(KITCHEN).url,
        "command": lambda: shlex.join([*MCPYARD, "run", str(KITCHEN)]),
        "file": lambda: KITCHEN,
        "config": lambda: write_config(tmp_path, {"k": kitchen()}),
        "hub": lambda: start_hub({"k": kitchen()}).wait_for("ready") and None,
        "hub's url": lambda: start_hub({"k": kitchen()}).url,
    }
    target = targets[kind]()

    done = mcpyard("call", "add", "a=2", "b=3", *(["--server", target] if target else []))

    assert (done.returncode, done.stdout) == (0, '{"total":5}\n'), done.stderr


def test_list_for_people_and_for_programs():
    text = mcpyard("list", *ON_KITCHEN).stdout
    found = json.loads(mcpyard("list", "--json", *ON_KITCHEN).stdout)

    for expected in (
        "add(a, b?)\n      Add two numbers.",
        "recipe(dish)",
        "kitchen://shelf/{number}",
    ):
        assert expected in text
    assert list(found) == ["tools", "prompts", "resources", "resourceTemplates"]
    assert found["tools"][-1]["name"] == "write_note"


def test_read_and_prompt():
    assert mcpyard("read", "kitchen://shelf/3", *ON_KITCHEN).stdout == "shelf 3"
    assert (
        mcpyard("prompt", "recipe", "dish=pie", *ON_KITCHEN).stdout == "user: How do I make pie?\n"
    )


def test_the_schema_decides_what_typed_text_means():
    kinds = {"zip": "string", "n": "integer", "on": "boolean", "where": "object"}
    properties = {name: {"type": kind} for name, kind in kinds.items()}
    properties["ids"] = {"type": "array", "items": {"type": "integer"}}
    definition = {"name": "t", "inputSchema": {"type": "object", "properties": properties}}
    server = shlex.join(scripted_command(tools=[definition]))
    words = ["zip=007", "n=7", "on=yes", 'where={"a":1}', "ids=1,2", "raw:=null", '{"more":"a=b"}']

    arrived = json.loads(mcpyard("call", "t", *words, "-s", server).stdout)["arguments"]

    assert arrived == {
        "zip": "007",
        "n": 7,
        "on": True,
        "where": {"a": 1},
        "ids": [1, 2],
        "raw": None,
        "more": "a=b",
    }


def test_progress_and_logs_go_to_stderr():
    done = mcpyard("call", "work", "--json", *ON_KITCHEN)
    assert json.loads(done.stdout)["content"][0]["text"] == "done"
    assert done.stderr.splitlines() == ["progress 1/2 half", "[warning] loud", "progress 2/2"]


@pytest.mark.parametrize("era", [[], ["--protocol", OLD]])
@pytest.mark.parametrize(
    ("name", "typed", "result"),
    [
        ("order", "cake\npie\nsalt, bread\n", "pie with ['salt', 'bread']"),
        ("order", "!decline\n", "decline"),
        ("order", "", "cancel"),
        ("muse", "Soup is good.\n", "Soup is good."),
        ("sign_in", "y\n", "true"),
    ],
)
def test_questions_are_put_to_the_person(era, name, typed, result):
    done = mcpyard("call", name, *era, *ON_KITCHEN, stdin=typed)
    assert done.stdout == f"{result}\n"
    assert "The server asks" in done.stderr


def test_on_a_terminal_there_is_a_progress_bar_and_the_question_is_answered_there():
    ours, theirs = pty.openpty()
    command = [*MCPYARD, "call", "order", "label=simmering", *map(str, ON_KITCHEN)]
    env = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        screen = b""
        for awaited, typed in (
            (b"dish (", b"soup\n"),
            (b"extras (", b"salt\n"),
            (b"soup with", b""),
        ):
            while awaited not in screen:
                screen += os.read(ours, 4096)
            os.write(ours, typed)
        assert process.wait() == 0
    os.close(ours)
    assert "━".encode() in screen


@pytest.mark.parametrize(
    ("words", "code", "reason"),
    [
        (["logs", "k"], 1, "No hub is running"),
        (["list", "-s", "no-such-program --flag"], 1, "was not found"),
        (["list", "-s", "http://127.0.0.1:1/mcp"], 1, "cannot be reached"),
        (["list", "-s", "ftp://example"], 2, "http://"),
        (["list", "-s", "missing.json"], 1, "missing.json"),
        (["list", "-s", "'unclosed"], 2, "quotation"),
        (["call", "echo", "hello", *ON_KITCHEN], 2, "NAME=VALUE"),
        (["call", "fail", *ON_KITCHEN], 1, "Burnt."),
        (["call", "ecko", *ON_KITCHEN], 1, "Did you mean echo"),
        (["call", "hang", "--timeout", "3", *ON_KITCHEN], 1, "no answer or progress for 3 s"),
        (["read", "kitchen://cellar", *ON_KITCHEN], 1, "not found"),
    ],
)
def test_a_failure_is_one_message_and_an_exit_code(words, code, reason):
    done = mcpyard(*words)
    assert (done.returncode, done.stdout) == (code, "")
    assert reason in done.stderr
    assert "Traceback" not in done.stderr


def test_a_killed_hub_is_not_taken_for_a_running_one(start_hub):
    hub = start_hub(None)
    hub.process.kill()
    hub.process.wait()
    assert "No hub is running" in mcpyard("status").stderr


def test_text_from_a_server_cannot_steer_the_terminal():
    assert (
        mcpyard("call", "echo", "text=\x1b]0;x\x07\r\x9b", *ON_KITCHEN).stdout
        == "\\x1b]0;x\\x07\\r\\x9b\n"
    )
