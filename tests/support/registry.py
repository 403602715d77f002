"""Entries for the registry, and a client for the hub's JSON routes."""

import json
import shlex
from urllib.parse import quote

from tests.support.programs import AUTH, scripted_command
from tests.support.wire import Http

OFFICIAL = "io.modelcontextprotocol.registry/official"


def server_json(name, version="1.0.0", **fields):
    return {
        "name": f"com.example/{name}",
        "description": f"About {name}.",
        "version": version,
        **fields,
    }


def package(identifier="notes", kind="npm", **fields):
    transport = {"type": "stdio"}
    return {
        "registryType": kind,
        "identifier": identifier,
        "version": "2.0.0",
        "transport": transport,
        **fields,
    }


def path_of(name, *more):
    return "/".join(["/v0.1/servers", quote(f"com.example/{name}", safe=""), *more])


def stand_in_runners(folder):
    """A folder for PATH whose npx, uvx and docker note how they were run, and serve MCP."""
    folder.mkdir()
    for runner in ("npx", "uvx", "docker"):
        record = f'{{ echo {runner} "$@"; echo "$API_KEY"; }} > {shlex.quote(str(folder / "ran"))}'
        (folder / runner).write_text(
            f"#!/bin/sh\n{record}\nexec {shlex.join(scripted_command())}\n"
        )
        (folder / runner).chmod(0o755)
    return folder


class Api:
    def __init__(self, hub, headers=AUTH):
        self._url, self._headers = hub.url, headers

    def send(self, verb, path, body=None, headers=None):
        with Http(self._url, self._headers) as http:
            response = http.send(verb, body, headers, path)
            return response.status, response.json()

    def ok(self, verb, path, body=None):
        status, answer = self.send(verb, path, body)
        assert status == 200, json.dumps(answer)
        return answer

    def publish(self, *documents):
        for document in documents:
            self.ok("POST", "/v0.1/publish", document)

    def listed(self, query=""):
        servers = (entry["server"] for entry in self.ok("GET", f"/v0.1/servers?{query}")["servers"])
        return [f"{s['name'].partition('/')[2]}@{s['version']}" for s in servers]

    def enable(self, name, **choice):
        choice["name"] = f"com.example/{name}"
        digest = self.ok("POST", "/api/registry/plan", choice)["digest"]
        return self.ok("POST", "/api/registry/enabled", choice | {"confirm": digest})
