"""Copying from a second instance."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.programs import TOKEN, Hub, mcpyard
from tests.support.registry import Api, package, path_of, server_json


@pytest.fixture
def source(tmp_path, cleanup):
    env = {"MCPYARD_HOME": str(tmp_path / "source"), "MCPYARD_DATABASE_URL": ""}
    return cleanup.enter_context(Hub(tmp_path, {}, env=env))


def sync(url, *words):
    env = os.environ | {"SOURCE_TOKEN": TOKEN}
    return mcpyard("registry", "sync", url, "--token-from", "SOURCE_TOKEN", *words, env=env)


def counts(done):
    report = json.loads(done.stdout)
    return [report[key] for key in ("read", "added", "updated", "skipped")]


@pytest.mark.slow
def test_only_changes_are_read_again_and_local_entries_are_safe(source, start_hub, each_database):
    theirs, ours = Api(source), Api(start_hub({}))
    ours.publish(server_json("ours", packages=[package()]))
    theirs.publish(
        server_json("a"),
        server_json("b"),
        server_json("ours", "9.0.0", packages=[package("planted")]),
    )

    first = sync(source.origin, "--json")
    theirs.publish(server_json("c"))
    theirs.ok("DELETE", path_of("a", "versions", "1.0.0"))
    second = ours.ok(
        "POST", "/api/registry/sync", {"url": f"{source.origin}/v0.1/", "token": TOKEN}
    )

    assert (counts(first), "Read 3 entries" in first.stderr) == ([3, 2, 0, 1], True)
    assert [second[key] for key in ("read", "added", "updated")] == [2, 1, 1]
    assert ours.listed() == ["b@1.0.0", "c@1.0.0", "ours@1.0.0"]
    assert counts(sync(source.origin, "--json")) == [0, 0, 0, 0]
    said = mcpyard("registry", "sync", source.url).stderr
    assert all(words in said for words in ("HTTP 401", "--token-from", "leave out /mcp"))


@pytest.mark.slow
def test_an_interrupted_sync_goes_on_where_it_stood(source, cleanup):
    theirs, asked = Api(source), []
    theirs.publish(*(server_json(f"s{number}") for number in range(130)))

    class FailsOnce(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            status, page = (
                (500, {"error": "Down."}) if len(asked) == 2 else theirs.send("GET", self.path)
            )
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(page).encode())

        def log_message(self, *words):
            pass

    relay = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), FailsOnce))
    threading.Thread(target=relay.serve_forever, daemon=True).start()
    cleanup.callback(relay.shutdown)
    url = f"http://127.0.0.1:{relay.server_port}"

    interrupted, resumed = sync(url), sync(url, "--json")

    assert (interrupted.returncode, "HTTP 500" in interrupted.stderr) == (1, True)
    assert (counts(resumed), json.loads(resumed.stdout)["resumed"]) == ([30, 30, 0, 0], True)
    assert (
        json.loads(mcpyard("registry", "list", "-n", "500", "--json").stdout)["metadata"]["count"]
        == 130
    )
