"""`mcpyard trace`, the wire log, and JSON logs."""

import json
import os
import signal
import subprocess

from mcpyard import Client, Server
from mcpyard.monitor.replay import read_trace
from tests.monitor.conftest import SECRET
from tests.support.programs import MCPYARD, OLD, PATIENCE, kitchen_command, mcpyard
from tests.support.wire import Http, Pipe, request, stateless, tool


def trace(hub, *flags):
    return mcpyard("trace", *flags, env=os.environ | hub.env)


def test_trace_follows_what_matches_its_filters(hub):
    with Http(hub.url) as http:
        http.handshake(name="followed")
        http.ask(request("tools/call", tool("new__fail")))
        argv = [*MCPYARD, "trace", "--json", "--errors", "--client", "followed"]
        with Pipe(argv, env=os.environ | hub.env) as pipe:
            assert pipe.receive()["error"] == "Burnt."
            http.ask(request("tools/call", tool("new__echo", text="fine")))
            http.ask(request("tools/call", tool("old__fail", code=-5)))
            assert pipe.receive()["name"] == "old__fail"
            pipe.process.send_signal(signal.SIGINT)
            assert pipe.receive() is None
    assert pipe.process.returncode == 0


def test_trace_shows_both_legs_and_lets_no_text_steer_the_terminal(hub):
    with Http(hub.url) as http:
        http.handshake(name="\x1b[2Jsly\nline")
        http.ask(request("tools/call", tool("old__echo", text=f"\x9b31m {SECRET}")))
    shown = trace(hub, "--no-follow", "--full", "-n", 1).stdout
    head, *messages, change, _ = shown.splitlines()
    assert "tools/call old__echo  [\\x1b[2Jsly line 1 -> old]" in head
    assert ["server" in line.partition("{")[0] for line in messages] == [False, True, True, False]
    assert change == "    * old__echo is called echo at its server."
    assert not [text for text in ("\x1b", "\x9b", SECRET) if text in shown]


def test_trace_says_so_when_nothing_matches(hub):
    done = trace(hub, "--no-follow", "--server", "typo")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "No exchange matches.\n")


def test_a_trace_is_saved_until_interrupted(hub, tmp_path):
    argv = [*MCPYARD, "trace", "--save", tmp_path / "t", "--follow", "-n", "0", "--errors"]
    with subprocess.Popen(argv, env=os.environ | hub.env, stderr=subprocess.PIPE) as saving:
        assert b"Ctrl-C" in saving.stderr.readline()
        with Http(hub.url) as http:
            http.ask(stateless("tools/call", tool("new__fail")))
            # The note that this earns shows that the call before it has been written.
            http.ask(stateless("tools/call", tool("new__fail") | {"requestState": "lost"}))
        assert b"whose start is not in the trace" in saving.stderr.readline()
        saving.send_signal(signal.SIGINT)
        assert saving.wait(PATIENCE) == 0
    assert [call.name for call in read_trace(tmp_path / "t").calls] == ["new__fail"]


def test_a_failed_save_leaves_the_file_alone(hub, tmp_path):
    (tmp_path / "t").write_text("precious")
    done = trace(hub, "--save", tmp_path / "t", "--server", "nowhere")
    assert (done.returncode, "Its servers are: new, old" in done.stderr) == (1, True)
    assert (tmp_path / "t").read_text() == "precious"


def test_what_cannot_be_read_is_shown_as_it_came(hub):
    with Pipe([*MCPYARD, "connect"], env=os.environ | hub.env) as pipe:
        pipe.handshake()
        pipe.ask(b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"password":"hunter2",')
    detail = json.loads(trace(hub, "--no-follow", "--full", "--json", "--errors", "-n", 1).stdout)
    assert (detail["summary"]["kind"], detail["summary"]["verdict"]) == ("unreadable", "refused")
    assert detail["messages"][0]["text"].endswith('"params":{"password":"***",')
    assert "Parse error" in detail["summary"]["error"]


def test_a_server_logs_its_wire_when_asked(tmp_path):
    env = os.environ | {"MCPYARD_TRACE": "1", "OVEN_API_KEY": SECRET, "PWD": "/home/cook"}
    with (tmp_path / "log").open("w") as log, Pipe(kitchen_command(), env=env, stderr=log) as pipe:
        pipe.handshake()
        pipe.ask(request("tools/call", tool("echo", text=f"{SECRET} in /home/cook"), id=2))
    lines = [line.split(" ", 3)[1:] for line in (tmp_path / "log").read_text().splitlines()]
    assert [arrow for _, arrow, _ in lines] == ["->", "<-", "->", "->", "<-"]
    assert json.loads(lines[3][2]) == request(
        "tools/call", tool("echo", text="*** in /home/cook"), id=2
    )
    assert json.loads(lines[4][2])["result"]["content"][0]["text"] == "*** in /home/cook"


async def test_a_client_logs_its_wire_only_when_asked(monkeypatch, capsys):
    async def use():
        async with Client(Server("quiet"), protocol=OLD) as client:
            await client.request("tools/list", {"apiKey": "hunter2"})
        return [line for line in capsys.readouterr().err.splitlines() if " quiet " in line]

    assert await use() == []
    monkeypatch.setenv("MCPYARD_TRACE", "1")
    lines = await use()
    methods = [json.loads(line.split(" ", 3)[3]).get("method") for line in lines]
    assert methods == ["initialize", None, "notifications/initialized", "tools/list", None]
    assert '"apiKey":"***"' in lines[3]


def test_logs_are_json_on_request(start_hub):
    hub = start_hub({"broken": {"command": "no-such-program"}}, "--json-logs")
    hub.wait_for("broken: failed")
    hub.stop()
    records = [json.loads(line) for line in hub.lines]
    assert all(record.keys() == {"time", "level", "logger", "message"} for record in records)
    assert any("no-such-program" in record["message"] for record in records)
