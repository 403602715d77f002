"""Run in a network of its own, in which loopback also has the public address that is given.

For each way of pointing inwards, it prints what became of the attempt.
"""

import asyncio
import json
import socket
import sys

from mcpyard import Client, MCPError, OAuth
from tests.oauth.parties import Issuer, Protected, Site, landing_of

PUBLIC = sys.argv[1]
NAMES = {"server.test": PUBLIC, "inside.test": "127.0.0.1"}


def resolve(host, *rest, usual=socket.getaddrinfo, **options):
    return usual(NAMES.get(host, host), *rest, **options)


def ways(server, issuer, inside):
    def at(host):
        return f"http://{host}:{inside.port}/in"

    def challenge(host):
        return lambda: setattr(server, "metadata_url", at(host))

    def redirect(path):
        return lambda: server.pages.update({path: (307, "", {"location": at("127.0.0.1")})})

    def endpoint(name):
        return lambda: issuer.metadata.update({name: at("inside.test")})

    event = f"event: endpoint\ndata: {at('127.0.0.1')}\n\n"
    stream = (200, event, {"content-type": "text/event-stream"})
    return {
        "nothing": lambda: None,
        "challenge": challenge("127.0.0.1"),
        "localhost": challenge("localhost"),
        "name": challenge("inside.test"),
        "mapped": challenge("[::ffff:127.0.0.1]"),
        "unspecified": challenge("0.0.0.0"),
        "number": challenge("2130706433"),
        "issuer": lambda: server.metadata.update(authorization_servers=[inside.origin]),
        "registration": endpoint("registration_endpoint"),
        "token": endpoint("token_endpoint"),
        "metadata redirect": redirect("/about"),
        "redirect": redirect("/mcp"),
        "event": lambda: server.pages.update(
            {"/mcp": lambda r: stream if r.method == "GET" else (405, {})}
        ),
    }


async def attempt(url, **options):
    try:
        async with Client(url, auth=OAuth(on_login=landing_of, **options)) as client:
            return (await client.call_tool("whoami")).text
    except MCPError as error:
        return error.message


async def main():
    socket.getaddrinfo, found = resolve, {}
    with Site() as inside:
        for way in ways(None, None, inside):
            with Issuer(PUBLIC) as issuer, Protected(issuer, PUBLIC) as server:
                ways(server, issuer, inside)[way]()
                found[way] = await attempt(server.url)
        with Issuer(PUBLIC) as issuer, Protected(issuer, PUBLIC) as server:
            url = f"http://server.test:{server.port}"
            server.metadata_url = f"{url}/about"
            server.on_refusal = lambda: NAMES.update({"server.test": "127.0.0.1"})
            found["rebinding"] = await attempt(f"{url}/mcp")
        with Issuer() as issuer, Protected(issuer, PUBLIC) as server:
            found["chosen issuer"] = await attempt(server.url, issuer=issuer.origin)
    print(json.dumps({"outcomes": found, "reached": len(inside.requests)}))


asyncio.run(main())
