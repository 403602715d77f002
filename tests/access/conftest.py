import itertools
import re
import socket
import threading
from contextlib import contextmanager

import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

from tests.support.programs import Hub, kitchen
from tests.support.tokens import bearer, new_token
from tests.support.wire import Http, stateless, text_of, tool

BUNDLES = {
    "office": {"include": ["k__echo", "k__hang", "k__wait_for"]},
    "vault": {"include": ["k__add"]},
}

_numbers = itertools.count()
WELL_KNOWN = "/.well-known/oauth-protected-resource"
ECHO = stateless("tools/call", tool("k__echo", text="hi"))
LISTEN = stateless("subscriptions/listen", {"notifications": {"toolsListChanged": True}})


def status(hub, token, path="/mcp", verb="POST", body=ECHO):
    with Http(hub.origin + path, bearer(token) if token else {}) as http:
        return http.send(verb, None if verb == "GET" else body).status


def count_of(hub, event, times=0):
    with Http(hub.url) as http:
        asked = stateless("tools/call", tool("k__wait_for", event=event, times=times))
        return int(text_of(http.ask(asked)))


def challenge_of(response):
    return dict(re.findall(r'(\w+)="([^"]*)"', response.headers["www-authenticate"]))


@contextmanager
def hosting(server):
    """Gives a client of the server, which is at /tools of an application."""
    mcp = server.asgi()
    app = Starlette(routes=[Mount("/tools", mcp), Mount(WELL_KNOWN, mcp)], lifespan=mcp.lifespan)
    host = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        url = f"http://127.0.0.1:{listening.getsockname()[1]}/tools/mcp"
        thread = threading.Thread(target=host.run, args=[[listening]])
        thread.start()
        try:
            with Http(url, {}) as http:
                yield http
        finally:
            host.should_exit = True
            thread.join()


def hub_in(folder, *flags, **top_level):
    """Hubs in one folder share a database."""
    servers, env = {"k": kitchen(shared=True)}, {"MCPYARD_HOME": str(folder / "home")}
    return Hub(folder, servers, *flags, top_level={"bundles": BUNDLES, **top_level}, env=env)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("access")


@pytest.fixture(scope="module")
def hub(folder):
    with hub_in(folder) as hub:
        yield hub


@pytest.fixture
def mint(hub):
    """Gives a new token's name and secret."""

    def mint(**keys):
        name = f"user-{next(_numbers)}"
        return name, new_token(hub, name, **keys)

    return mint
