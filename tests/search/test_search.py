"""Finding tools: by keywords, with a scripted embeddings endpoint, and with the real model."""

import asyncio
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.programs import mcpyard, scripted, write_config

TOOLS = {
    "forecast": "Tell tomorrow's weather in a city.",
    "post_letter": "Send an email to someone.",
    "drawChart": "Plot numbers as a picture.",
    "chaxun": "查询火车票的余票和时刻表",
    "fanyi": "把文本翻译成其他语言",
}
# To the scripted endpoint, the words of one row mean the same.
SYNONYMS = [("weather", "umbrella"), ("email", "correspondence"), ("plot", "graph")]


def servers(tools=TOOLS):
    listed = [
        {"name": name, "description": text, "inputSchema": {"type": "object"}}
        for name, text in tools.items()
    ]
    return {"s": scripted(results={"tools/list": {"tools": listed}})}


def settings(**search):
    return {
        "bundles": {
            "all": {"include": ["*"], "search": True},
            "mail": {"include": ["s__post*", "s__fanyi"], "search": True},
        },
        "search": search,
    }


class Embeddings(BaseHTTPRequestHandler):
    def do_POST(self):
        texts = json.loads(self.rfile.read(int(self.headers["content-length"])))["input"]
        self.server.texts += texts
        self.server.open.wait()
        rows = [
            [*(float(any(w in t.lower() for w in row)) for row in SYNONYMS), 0.1] for t in texts
        ]
        self.send_response(200 if self.headers["authorization"] == "Bearer sesame-sesame" else 401)
        self.end_headers()
        self.wfile.write(
            json.dumps(
                {"data": [{"index": n, "embedding": r} for n, r in enumerate(rows)]}
            ).encode()
        )

    def log_message(self, *words):
        pass


@pytest.fixture
def endpoint(cleanup, monkeypatch):
    server = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Embeddings))
    server.texts, server.open = [], threading.Event()
    server.open.set()
    server.settings = {
        "baseUrl": f"http://127.0.0.1:{server.server_port}/v1",
        "model": "m",
        "apiKey": "${KEY}",
    }
    monkeypatch.setenv("KEY", "sesame-sesame")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    cleanup.callback(server.shutdown)
    cleanup.callback(server.open.set)
    return server


async def find(client, query, mode=None):
    """With a `mode`, it asks until the hub answers in that one."""
    while True:
        found = (await client.call_tool("find_tools", {"query": query})).structured_content
        if mode in (None, found["mode"]):
            return found | {"names": [tool["name"].removeprefix("s__") for tool in found["tools"]]}
        await asyncio.sleep(0.05)


async def test_keywords_work_with_no_model_and_say_so(start_hub, tmp_path):
    hub = start_hub(servers(), top_level=settings(folder=str(tmp_path)))
    async with hub.client("/mcp/all") as client:
        await client.list_tools()
        await asyncio.to_thread(hub.wait_for, "only keywords")
        for query, name in [
            ("sending emails", "post_letter"),
            ("draw a chart", "drawChart"),
            ("我想查火车票", "chaxun"),
        ]:
            found = await find(client, query)
            assert (found["names"][0], found["mode"]) == (name, "keyword")
        assert "tokenizer.json" in found["notice"]
        assert (await find(client, '" OR NEAR( * ^ -'))["names"] == []


async def test_meaning_joins_in_when_it_is_ready_and_holds_nothing_up(start_hub, endpoint):
    endpoint.open.clear()
    hub = start_hub(servers(), top_level=settings(**endpoint.settings))
    async with hub.client("/mcp/all") as client, hub.client("/mcp/mail") as narrow:
        early = await find(client, "weather")
        assert (early["names"][0], early["mode"]) == ("forecast", "keyword")
        assert not (await client.call_tool("call_tool", {"name": "s__forecast"})).is_error

        endpoint.open.set()

        assert (await find(client, "umbrella", "hybrid"))["names"][0] == "forecast"
        assert (await find(client, "翻译一段话", "hybrid"))["names"][0] == "fanyi"
        assert sorted((await find(narrow, "umbrella", "hybrid"))["names"]) == [
            "fanyi",
            "post_letter",
        ]


@pytest.mark.slow
async def test_only_changed_tools_are_embedded_again_and_two_hubs_share_a_home(start_hub, endpoint):
    top_level = settings(**endpoint.settings)
    first = start_hub(servers(), top_level=top_level)
    async with first.client("/mcp/all") as client:
        await find(client, "graph", "hybrid")
        endpoint.texts.clear()

        changed = servers(TOOLS | {"post_letter": "Plot an email's route."})
        first.config.write_text(json.dumps({"mcpServers": changed, **top_level}))
        while "route" not in json.dumps((await find(client, "correspondence", "hybrid"))["tools"]):
            pass
        async with start_hub(changed, top_level=top_level).client("/mcp/all") as other:
            assert (await find(other, "umbrella", "hybrid"))["names"][0] == "forecast"
        assert (await find(client, "umbrella"))["mode"] == "hybrid"

    assert [text for text in endpoint.texts if ":" in text] == [
        "s post letter: Plot an email's route."
    ]


def search(config, *words, **options):
    done = mcpyard("search", *words, "--config", config, "--json", **options)
    found = json.loads(done.stdout)
    return found["tools"][0]["name"], found["mode"], done.stderr


@pytest.mark.slow
def test_the_command_survives_a_damaged_index_and_explains_a_wrong_key(tmp_path, endpoint, home):
    config = write_config(tmp_path, servers(), **settings(**endpoint.settings))
    assert search(config, "umbrella")[:2] == ("s__forecast", "hybrid")
    for file in (home / "cache" / "search").rglob("*"):
        if file.is_file():
            file.write_bytes(b"Damaged.")

    assert search(config, "correspondence", "--bundle", "mail")[:2] == ("s__post_letter", "hybrid")

    name, mode, said = search(config, "weather", env=os.environ | {"KEY": "wrong-wrong"})
    assert (name, mode, "apiKey" in said, "wrong-wrong" in said) == (
        "s__forecast",
        "keyword",
        True,
        False,
    )


@pytest.mark.slow
def test_the_default_model_finds_by_meaning(tmp_path):
    config = write_config(tmp_path, servers())
    name, mode, said = search(config, "will it rain")
    if "could not be fetched" in said:
        pytest.skip("the embedding model cannot be downloaded here")
    assert (name, mode) == ("s__forecast", "hybrid")
    assert search(config, "火车票")[0] == "s__chaxun"
