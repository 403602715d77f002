"""Recording the bytes between two peers, and checking them against the official schemas."""

import json
import shlex
import socket
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

import httptools
import jsonschema_rs


class PipeTap:
    """Wraps a stdio command."""

    def __init__(self, folder, name, argv):
        self._folder, self._name = folder, name
        stem = shlex.quote(str(folder / name))
        command = shlex.join(map(str, argv))
        self.argv = ["sh", "-c", f"tee {stem}.$$.in | {command} | tee {stem}.$$.out"]

    def messages(self):
        """Those to the server, and those from it. Of several processes, the busiest counts."""
        sent = max(self._folder.glob(f"{self._name}.*.in"), key=lambda file: file.stat().st_size)
        files = sent, sent.with_suffix(".out")
        return [[json.loads(line) for line in f.read_bytes().split(b"\n")[:-1]] for f in files]


class PortTap:
    """Stands in front of a port on loopback."""

    def __init__(self, port):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.origin = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._recordings = []
        self._sockets = []
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        _hang_up(self._listener)
        self.cut()

    def cut(self):
        """Break every connection that is open now."""
        while self._sockets:
            _hang_up(self._sockets.pop())

    def _accept(self, port):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", port))
                self._sockets += client, server
                self._recordings.append(recording := (bytearray(), bytearray()))
                for leg in ((client, server, recording[0]), (server, client, recording[1])):
                    leg[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=_copy, args=leg, daemon=True).start()

    def sent(self):
        return b"".join(bytes(recording[0]) for recording in self._recordings)

    def messages(self):
        parsers = httptools.HttpRequestParser, httptools.HttpResponseParser
        return [
            [message for r in self._recordings for message in _Bodies(parser, r[side]).messages()]
            for side, parser in enumerate(parsers)
        ]


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()


def _copy(source, sink, recording):
    with suppress(OSError):
        while chunk := source.recv(65536):
            recording += chunk
            sink.sendall(chunk)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


class _Bodies:
    def __init__(self, parser, data):
        self._bodies = []
        parser(self).feed_data(bytes(data))

    def on_message_begin(self):
        self._bodies.append(b"")

    def on_body(self, chunk):
        self._bodies[-1] += chunk

    def messages(self):
        lines = (
            line.removeprefix(b"data: ") for body in self._bodies for line in body.split(b"\n")
        )
        return [json.loads(line) for line in lines if line.startswith(b"{")]


_RESULTS = {
    "initialize": "InitializeResult",
    "server/discover": "DiscoverResult",
    "subscriptions/listen": "SubscriptionsListenResult",
    "tools/list": "ListToolsResult",
    "tools/call": "CallToolResult",
    "prompts/list": "ListPromptsResult",
    "prompts/get": "GetPromptResult",
    "resources/list": "ListResourcesResult",
    "resources/templates/list": "ListResourceTemplatesResult",
    "resources/read": "ReadResourceResult",
    "completion/complete": "CompleteResult",
    "elicitation/create": "ElicitResult",
    "sampling/createMessage": "CreateMessageResult",
    "roots/list": "ListRootsResult",
}


@cache
def _validator(folder, revision, name):
    schema = json.loads((Path(folder) / f"{revision}.json").read_text())
    section = "$defs" if "$defs" in schema else "definitions"
    assert name in schema[section], f"{revision} has no {name}"
    return jsonschema_rs.validator_for(schema | {"$ref": f"#/{section}/{name}"})


def schema_faults(folder, revision, to_server, from_server):
    """Each way in which the messages of one connection break that revision's schema."""
    faults = []
    for side, own, other in (
        ("Client", to_server, from_server),
        ("Server", from_server, to_server),
    ):
        asked = {m["id"]: m["method"] for m in other if "method" in m and "id" in m}
        for message in own:
            checks = [("JSONRPCMessage", message)]
            if "method" in message:
                checks.append((side + ("Request" if "id" in message else "Notification"), message))
            elif "result" in message:
                result = message["result"]
                interim = result.get("resultType") == "input_required"
                kind = _RESULTS.get(asked[message["id"]], "EmptyResult")
                checks.append(("InputRequiredResult" if interim else kind, result))
            faults += [
                f"not a {name}: {json.dumps(value)[:600]}"
                for name, value in checks
                if not _validator(folder, revision, name).is_valid(value)
            ]
    return faults
