"""Reading a hub's traffic and metrics over HTTP."""

import json
import urllib.request
from contextlib import contextmanager
from urllib.parse import urlencode

from tests.support.programs import AUTH, PATIENCE


def opened(hub, path, headers=AUTH, verb=None, **query):
    url = f"{hub.origin}{path}?{urlencode(query)}"
    request = urllib.request.Request(url, headers=headers, method=verb)
    return urllib.request.urlopen(request, timeout=PATIENCE)


def get(hub, path, **query):
    with opened(hub, path, **query) as response:
        return json.load(response)


def summaries(hub, **query):
    return get(hub, "/api/traffic", **query)["exchanges"]


def latest(hub, **query):
    """The latest exchange that matches, in full."""
    return get(hub, f"/api/traffic/{summaries(hub, limit=1, **query)[0]['id']}")


def timeline(detail):
    return [(message["way"], message["label"]) for message in detail["messages"]]


@contextmanager
def following(hub, **query):
    """Gives each summary as it is streamed."""
    with opened(hub, "/api/traffic/live", limit=0, **query) as response:
        assert json.loads(response.readline())["exchanges"] == []
        yield (summary for line in response for summary in json.loads(line)["exchanges"])
