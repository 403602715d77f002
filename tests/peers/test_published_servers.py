"""Eleven published servers in one hub. Those that need an account are only listed."""

import json
import os
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.peers.driving import ready_hub
from tests.peers.postgres import running_postgres
from tests.support import peers
from tests.support.programs import NEW, OLD, entry

A_TOOL_OF = {
    "everything": "echo",
    "files": "read_text_file",
    "memory": "create_entities",
    "playwright": "browser_click",
    "brave": "brave_web_search",
    "figma": "get_figma_data",
    "git": "git_log",
    "time": "convert_time",
    "sqlite": "read_query",
    "zvec": "vector_query",
    "postgres": "execute_sql",
}
STAYING_LOCAL = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PAGE = """<!doctype html><title>Gate</title><h1>The gate is shut</h1>
<button onclick="document.querySelector('h1').textContent = 'The gate is open'">Open</button>"""


def playwright(folder):
    settings = folder / "playwright.json"
    launch = {"executablePath": peers.system_program("chromium"), "args": STAYING_LOCAL}
    timeouts = {"action": 30_000}
    settings.write_text(json.dumps({"browser": {"launchOptions": launch}, "timeouts": timeouts}))
    flags = ["--headless", "--isolated", *["--no-sandbox"] * (os.geteuid() == 0)]
    return [*peers.node_program("playwright-mcp"), "--config", settings, *flags]


@pytest.fixture(scope="module")
def servers(tmp_path_factory, project):
    folder = tmp_path_factory.mktemp("servers")
    node, python = peers.node_program, peers.python_program

    def at_home(argv, **env):
        return entry(argv, cwd=str(folder), env={"HOME": str(folder), **env})

    with running_postgres() as database:
        yield {
            "everything": at_home(peers.everything()),
            "files": at_home(peers.filesystem(project)),
            "memory": at_home(node("mcp-server-memory"), MEMORY_FILE_PATH=str(folder / "memory")),
            "playwright": at_home(playwright(folder)),
            "brave": at_home(node("brave-search-mcp-server"), BRAVE_API_KEY="not-a-key"),
            "figma": at_home(
                [*node("figma-developer-mcp"), "--stdio", "--no-telemetry"],
                FIGMA_API_KEY="not-a-key",
                DO_NOT_TRACK="1",
            ),
            "git": at_home(peers.git(project)),
            "time": at_home(python("sdk2", "mcp-server-time")),
            "sqlite": at_home([*python("sqlite", "mcp-server-sqlite"), "--db-path", "yard.db"]),
            "zvec": at_home(python("zvec", "zvec-mcp-server")),
            "postgres": at_home(python("postgres", "postgres-mcp"), DATABASE_URI=database),
        }


@pytest.fixture(scope="module")
def hub(tmp_path_factory, servers):
    with ready_hub(tmp_path_factory, servers) as hub:
        yield hub


@pytest.fixture
def call(hub):
    """Each call comes from a new client, so whatever lasts between calls is kept by the hub."""

    async def call(tool, **arguments):
        async with hub.client() as client:
            result = await client.call_tool(tool, arguments)
        assert not result.is_error, result.text
        return result.text

    return call


@pytest.fixture
def page(tmp_path):
    (tmp_path / "index.html").write_text(PAGE)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.mark.parametrize("revision", [NEW, OLD])
async def test_every_tool_of_every_server_is_listed(hub, revision):
    async with hub.client(protocol=revision) as client:
        names = [tool.name for tool in await client.list_tools()]

    assert set(names) >= {f"{key}__{tool}" for key, tool in A_TOOL_OF.items()}
    assert all(re.fullmatch(r"[\w-]{1,48}", name, re.ASCII) for name in names)
    counts = {key: int(hub.wait_for(rf"{key}: ready \((\d+) tools")[1]) for key in A_TOOL_OF}
    assert (counts["brave"], counts["zvec"]) == (8, 17)
    assert len(set(names)) == len(names) == sum(counts.values())


def test_each_is_spoken_to_in_its_newest_revision(hub):
    found = {key: hub.wait_for(rf"{key}: ready \(.*MCP (\S+)\)")[1] for key in A_TOOL_OF}

    assert found == dict.fromkeys(A_TOOL_OF, OLD) | {"git": NEW, "time": NEW}


async def test_playwright_opens_a_page_and_then_clicks_in_it(call, page):
    await call("playwright__browser_navigate", url=page)
    before = await call("playwright__browser_snapshot")
    button = re.search(r'button "Open" \[ref=(\w+)\]', before)[1]
    await call("playwright__browser_click", target=button)
    after = await call("playwright__browser_snapshot")
    await call("playwright__browser_close")

    assert "The gate is shut" in before
    assert "The gate is open" in after


CREATE = "CREATE TABLE crates (weight integer)"
INSERT = "INSERT INTO crates VALUES (19), (23)"
SELECT = "SELECT sum(weight) AS total FROM crates"


async def test_sqlite_answers_a_query(call):
    await call("sqlite__create_table", query=CREATE)
    await call("sqlite__write_query", query=INSERT)

    assert await call("sqlite__read_query", query=SELECT) == "[{'total': 42}]"


async def test_postgres_answers_a_query(call):
    await call("postgres__execute_sql", sql=CREATE)
    await call("postgres__execute_sql", sql=INSERT)

    assert await call("postgres__execute_sql", sql=SELECT) == "[{'total': 42}]"


async def test_git_shows_a_log(call, project):
    assert "Keep some notes" in await call("git__git_log", repo_path=str(project))


async def test_zvec_stores_vectors_and_finds_the_nearest(call, tmp_path):
    async def zvec(tool, **params):
        return await call(f"zvec__{tool}", params={"collection_name": "winds", **params})

    field = {"name": "way", "data_type": "VECTOR_FP32", "dimension": 2}
    ways = {"north": [0, 1], "east": [1, 0], "south": [0, -1]}
    await zvec("create_and_open_collection", path=str(tmp_path / "winds"), vector_fields=[field])
    await zvec("insert_documents", documents=[{"id": n, "vectors": {"way": ways[n]}} for n in ways])

    found = await zvec(
        "vector_query", field_name="way", vector=[0.9, 0.1], topk=1, response_format="json"
    )

    assert [document["id"] for document in json.loads(found)] == ["east"]


async def test_memory_recalls_what_it_was_told(call):
    gate = {"name": "gate", "entityType": "thing", "observations": ["creaks"]}
    await call("memory__create_entities", entities=[gate])

    assert json.loads(await call("memory__search_nodes", query="creaks"))["entities"] == [gate]


async def test_time_converts(call):
    zones = {"source_timezone": "UTC", "target_timezone": "Asia/Tokyo"}

    assert "T21:00:00+09:00" in await call("time__convert_time", time="12:00", **zones)
