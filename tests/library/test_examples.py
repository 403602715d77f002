"""Each example, as a program on stdio."""

import sqlite3
from contextlib import closing

import pytest

from mcpyard import Change, Client, ConnectionFailed
from tests.support.programs import ROOT

EXAMPLES = ROOT / "examples"
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT {} FROM n"


async def test_calculator(connect):
    async with connect(EXAMPLES / "calculator.py") as client:
        for name, arguments, text in [
            ("add", {"a": 1, "b": 2}, "3.0"),
            ("subtract", {"a": 1, "b": 2}, "-1.0"),
            ("multiply", {"a": 3, "b": 2}, "6.0"),
            ("multiply", {"a": 1e308, "b": 10}, "The result is too large."),
            ("divide", {"dividend": 1, "divisor": 4}, "0.25"),
            ("divide", {"dividend": 1, "divisor": 0}, "The divisor must not be zero."),
            ("summarize", {"numbers": [1, 3]}, '{"mean":2.0,"median":2.0,"deviation":1.0}'),
        ]:
            assert (await client.call_tool(name, arguments)).text == text
        assert (await client.read_resource("calculator://constants/pi")).text.startswith("3.14")
        assert (await client.get_prompt("solve", {"problem": "2 + 2"})).text.endswith("2 + 2")


async def test_notebook(connect):
    agreements = iter([False, True])
    callbacks = {
        "on_sample": lambda request: " and ".join(request.messages[0].text.splitlines()[1:]),
        "on_elicit": lambda request: next(agreements),
    }
    async with connect(EXAMPLES / "notebook.py", **callbacks) as client:
        assert (await client.call_tool("condense")).is_error
        for text in ("tea", "milk"):
            await client.call_tool("add_note", {"text": text})
        assert (await client.call_tool("condense")).text == "The notes were kept."
        assert (await client.read_resource("notebook://notes")).text == "tea\nmilk"
        async with client.watch("notebook://notes") as changes:
            await client.call_tool("condense")
            assert await anext(changes) == Change("resource", "notebook://notes")
        assert (await client.read_resource("notebook://notes")).text == "tea and milk"


@pytest.fixture
def database(tmp_path):
    path = tmp_path / "data" / "my shop?.db"
    path.parent.mkdir()
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(
            "CREATE TABLE goods (name TEXT, photo BLOB); INSERT INTO goods VALUES ('tea', x'ff');"
        )
    return path


@pytest.fixture
async def shop(database):
    env = {"SQLITE_DATABASE": str(database), "SQLITE_MAX_SECONDS": "0.5"}
    async with Client(EXAMPLES / "sqlite_server.py", env=env) as client:
        yield client


async def query(client, sql, **arguments):
    return await client.call_tool("run_query", {"sql": sql, **arguments})


async def test_sqlite_reads_within_bounds(shop):
    schema = await shop.read_resource("sqlite://schema")
    assert schema.text == "CREATE TABLE goods (name TEXT, photo BLOB);\n"
    found = await query(shop, "SELECT * FROM goods WHERE name = ?;", parameters=["tea"])
    table = {"columns": ["name", "photo"], "rows": [["tea", "/w=="]], "truncated": False}
    assert found.structured_content == table
    listed = await query(shop, "SELECT value FROM json_each('[1]')")
    assert listed.structured_content["rows"] == [[1]]
    many = (await query(shop, ENDLESS.format("i"), limit=3)).structured_content
    assert (many["rows"], many["truncated"]) == ([[1], [2], [3]], True)
    wide = (await query(shop, ENDLESS.format("hex(zeroblob(200000))"))).structured_content
    assert (len(wide["rows"]), wide["truncated"]) == (2, True)
    assert "maximum of 1000" in (await query(shop, "SELECT 1", limit=1001)).text
    assert "too big" in (await query(shop, "SELECT zeroblob(1e8)")).text
    assert "stopped after 0.5 s" in (await query(shop, ENDLESS.format("count(*)"))).text
    assert "no such table: good" in (await query(shop, "SELECT * FROM good")).text


async def test_sqlite_changes_nothing(shop, database):
    before, other = database.read_bytes(), database.with_name("other.db")
    for sql in [
        "DELETE FROM goods",
        "DROP TABLE goods",
        "WITH x AS (SELECT 1) INSERT INTO goods SELECT 1, 2 FROM x",
        "SELECT 1; DELETE FROM goods",
        "UPDATE sqlite_master SET sql = ''",
        "CREATE TEMP TABLE t (a)",
        "PRAGMA journal_mode = WAL",
        "PRAGMA writable_schema = ON",
        f"ATTACH '{other}' AS other",
        f"VACUUM INTO '{other}'",
        f"SELECT load_extension('{other}')",
    ]:
        result = await query(shop, sql)
        assert result.is_error, sql
        assert result.text.startswith("SQLite: "), sql
    assert (database.read_bytes(), list(database.parent.iterdir())) == (before, [database])


async def test_sqlite_says_what_it_needs():
    with pytest.raises(ConnectionFailed, match="Set SQLITE_DATABASE"):
        await Client(EXAMPLES / "sqlite_server.py").__aenter__()
