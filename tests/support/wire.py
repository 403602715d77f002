"""Clients that share no code with mcpyard, for tests that care about each byte and header."""

import http.client
import itertools
import json
import queue
import subprocess
import threading
from contextlib import suppress
from urllib.parse import urlsplit

from mcpyard import MCPError
from tests.support.programs import AUTH, NEW, OLD, PATIENCE

PREFIX = "io.modelcontextprotocol/"
_ids = itertools.count(1000)


def request(method, params=None, *, id=None):
    message = {"jsonrpc": "2.0", "id": next(_ids) if id is None else id, "method": method}
    return message if params is None else message | {"params": params}


def notification(method, **params):
    return {"jsonrpc": "2.0", "method": method, "params": params}


def stateless(method, params=None, *, capabilities=None, meta=None, id=None):
    envelope = {f"{PREFIX}protocolVersion": NEW, f"{PREFIX}clientCapabilities": capabilities or {}}
    return request(method, {**(params or {}), "_meta": envelope | (meta or {})}, id=id)


def initialize(revision=OLD, capabilities=None, name="raw"):
    params = {"protocolVersion": revision, "capabilities": capabilities or {}}
    return request("initialize", params | {"clientInfo": {"name": name, "version": "1"}})


def tool(name, /, **arguments):
    return {"name": name, "arguments": arguments}


def text_of(response):
    assert "result" in response, response
    return response["result"]["content"][0]["text"]


def as_bytes(message):
    return message if isinstance(message, bytes) else json.dumps(message).encode()


class Pipe:
    """A program on stdio."""

    def __init__(self, argv, **options):
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(list(map(str, argv)), stdin=pipe, stdout=pipe, **options)
        self._lines = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self.process.stdout as stream:
            for line in stream:
                self._lines.put(line)
        self._lines.put(None)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        try:
            self.process.wait(PATIENCE)
        finally:
            self.process.kill()
        self._reader.join(5)

    def send(self, *messages):
        self.process.stdin.write(b"".join(as_bytes(message) + b"\n" for message in messages))
        self.process.stdin.flush()

    def receive(self):
        line = self._lines.get(timeout=PATIENCE)
        return line and json.loads(line)

    def ask(self, message):
        """The next response, with notifications skipped."""
        self.send(message)
        while "method" in (reply := self.receive()):
            pass
        return reply

    def handshake(self, revision=OLD, capabilities=None):
        reply = self.ask(initialize(revision, capabilities))
        self.send(notification("notifications/initialized"))
        return reply


class Response:
    def __init__(self, connection):
        self._connection = connection
        self._raw = connection.getresponse()
        self.status = self._raw.status
        self.headers = self._raw.headers
        self.last_id = None

    def close(self):
        self._raw.close()
        self._connection.close()

    def line(self):
        return self._raw.readline().decode()

    def next_data(self):
        """The next event's data, or None at the end of the stream."""
        data = None
        while line := self._raw.readline():
            key, _, value = line.decode().rstrip("\n").partition(": ")
            if key == "id":
                self.last_id = value
            elif key == "data":
                data = value
            elif not key and not value and data is not None:
                return data
        return None

    def next(self):
        while (data := self.next_data()) == "":
            pass
        return data and json.loads(data)

    def messages(self):
        if self.headers["content-type"] == "text/event-stream":
            return list(iter(self.next, None))
        return [json.loads(body)] if (body := self._raw.read()) else []

    def json(self):
        return self.messages()[-1]


class Http:
    """Streamable HTTP, with one connection for each request."""

    def __init__(self, url, headers=AUTH):
        self.url = urlsplit(url)
        self.headers = dict(headers)
        self._responses = []

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for response in self._responses:
            response.close()

    def start(self, verb, body=None, headers=None, path=None):
        """Send a request, and return the connection without waiting. None removes a header."""
        merged = {
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
        }
        merged |= self.headers | _mirrored(body) | (headers or {})
        connection = http.client.HTTPConnection(self.url.netloc, timeout=PATIENCE)
        self._responses.append(connection)
        data = as_bytes(body) if isinstance(body, dict | list) else body
        sent = {name: value for name, value in merged.items() if value is not None}
        connection.request(verb, path or self.url.path, data, sent)
        return connection

    def send(self, verb, body=None, headers=None, path=None):
        self._responses.append(Response(self.start(verb, body, headers, path)))
        return self._responses[-1]

    def post(self, body, headers=None):
        return self.send("POST", body, headers)

    def ask(self, body, headers=None):
        return self.post(body, headers).json()

    def handshake(self, revision=OLD, capabilities=None, name="raw"):
        response = self.post(initialize(revision, capabilities, name))
        self.headers |= {"Mcp-Session-Id": response.headers["mcp-session-id"]}
        self.headers |= {"MCP-Protocol-Version": revision}
        assert self.post(notification("notifications/initialized")).status == 202
        return response.json()


def _mirrored(body):
    params = body.get("params") if isinstance(body, dict) else None
    meta = params.get("_meta") if isinstance(params, dict) else None
    if not isinstance(meta, dict) or f"{PREFIX}protocolVersion" not in meta:
        return {}
    return {
        "MCP-Protocol-Version": meta[f"{PREFIX}protocolVersion"],
        "Mcp-Method": body["method"],
        "Mcp-Name": params.get("name") or params.get("uri") or params.get("taskId"),
    }


async def failure_of(calling):
    """What a tool call failed with, whether as a result or as an error."""
    try:
        result = await calling
    except MCPError as error:
        return error.message
    assert result.is_error, result
    return result.text
