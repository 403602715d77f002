import asyncio
import io
import itertools
import threading
from typing import Literal

import pytest

from mcpyard import CallTimeout, Client, MCPError, ResourceNotFound
from mcpyard.server.resources import MAX_READ_BYTES
from mcpyard.types import ResourceContents, ResourceResult
from tests.support.programs import scripted_command

LINES = [f"line {number} é\n" for number in range(10)]
WHOLE = "".join(LINES)
PART = ResourceContents("a://b", text="b", mime_type="text/csv")


@pytest.mark.parametrize(
    ("value", "text", "blob", "mime_type"),
    [
        ("é", "é", None, "text/plain"),
        ("", "", None, "text/plain"),
        (b"ab", None, b"ab", "application/octet-stream"),
        (bytearray(b"ab"), None, b"ab", "application/octet-stream"),
        ({"a": 1}, '{"a":1}', None, "application/json"),
        ([], "[]", None, "application/json"),
        (PART, "b", None, "text/csv"),
        (ResourceResult([PART]), "b", None, "text/csv"),
    ],
)
async def test_what_a_resource_may_return(server, value, text, blob, mime_type):
    server.resource("a://b", name="b")(lambda: value)
    async with Client(server) as client:
        read = await client.read_resource("a://b")
    assert read.contents == [ResourceContents("a://b", text, blob, mime_type)]


async def test_templates(server, connect):
    @server.resource("project://{id}/active_tasks{?limit,state}", title="Tasks")
    def tasks(id: int, limit: int = 10, state: Literal["open", "done"] = "open"):
        """What is to do."""
        return None if id == 404 else [id, limit, state]

    @server.resource("project://0/active_tasks", mime_type="text/markdown")
    def special():
        return "special"

    async with connect(server) as client:
        [template], [fixed] = await client.list_resource_templates(), await client.list_resources()
        assert (template.name, template.title) == ("tasks", "Tasks")
        assert template.description == "What is to do."
        assert (await client.read_resource(fixed.uri)).text == "special"
        assert (await client.read_resource("project://7/active_tasks")).text == '[7,10,"open"]'
        read = await client.read_resource("project://7/active_tasks?state=done&limit=2")
        assert read.text == '[7,2,"done"]'
        with pytest.raises(MCPError, match=r'`id`: Expected `int`.*got "x"'):
            await client.read_resource("project://x/active_tasks")
        with pytest.raises(MCPError, match='`state`: expected one of "done", "open"; got "x"'):
            await client.read_resource("project://1/active_tasks?state=x")
        for uri in ("project://404/active_tasks", "project://7/other"):
            with pytest.raises(ResourceNotFound):
                await client.read_resource(uri)


def test_a_template_must_fit_its_function(server):
    def read(a): ...

    for uri, message in [
        ("x://fixed", "may not supply `a`"),
        ("x://q{?a}", "give it a default"),
        ("x://{a}/{b}", "no parameter for {b}"),
        ("no-scheme", "with a scheme"),
        (read, "with a scheme"),
    ]:
        with pytest.raises(TypeError, match=message):
            server.resource(uri)(read)


async def test_files(server, tmp_path):
    folder = tmp_path / "public"
    (folder / "sub").mkdir(parents=True)
    (tmp_path / "private.txt").write_text("private")
    files = {
        "sub/a b.csv": (b"a\r\nb\r\n", True),
        "code.ts": (b"let a", True),
        "run.sh": (b"ls", True),
        "a.png": (b"ascii", False),
        "latin.txt": (b"caf\xe9", False),
        "zeros": (b"\0\0", False),
    }
    server.resource("files://{+path}", name="files")(lambda path: folder / path)
    server.resource("docs:///{+path}", name="docs")(lambda path: folder / path)
    async with Client(server) as client:
        for name, (data, is_text) in files.items():
            (folder / name).write_bytes(data)
            read = await client.read_resource("docs:///" + name.replace(" ", "%20"))
            assert (read.data, read.contents[0].text is not None) == (data, is_text), name
        for name in ("missing", "sub", "run.sh/inside"):
            with pytest.raises(ResourceNotFound):
                await client.read_resource(f"docs:///{name}")
        for start in ("docs:///", "files://"):
            for path in ("../private.txt", "%2E%2E%2Fprivate.txt", tmp_path / "private.txt"):
                with pytest.raises(MCPError, match="must not be an absolute path or contain"):
                    await client.read_resource(f"{start}{path}")


async def lines_async():
    for line in LINES:
        yield line


@pytest.mark.parametrize("kind", ["text", "path", "file", "generator", "async", "other server"])
async def test_ranges(server, connect, tmp_path, kind):
    (tmp_path / "log").write_text(WHOLE, "utf-8")
    sources = {
        "text": lambda: WHOLE,
        "path": lambda: tmp_path / "log",
        "file": lambda: (tmp_path / "log").open(encoding="utf-8"),
        "generator": lambda: (line for line in LINES),
        "async": lines_async,
    }
    if kind in sources:
        server.resource("a://log", name="log")(sources[kind])
        client = connect(server)
    else:
        whole = {"contents": [{"uri": "a://log", "text": WHOLE}]}
        client = Client(scripted_command(results={"resources/read": whole}))
    async with client:
        for wanted, expected in [
            ({}, WHOLE),
            ({"lines": 0}, ""),
            ({"lines": 2}, "".join(LINES[:2])),
            ({"lines": range(8, 99)}, "".join(LINES[8:])),
            ({"lines": range(50, 60)}, ""),
            ({"byte_range": range(5, 9)}, "0 é"),
            ({"byte_range": range(2**62, 2**62 + 1)}, ""),
        ]:
            assert (await client.read_resource("a://log", **wanted)).text == expected
        assert (await client.read_resource("a://log", byte_range=range(7, 8))).data == b"\xc3"
        for wanted in ({"lines": -1}, {"lines": range(0, 4, 2)}):
            with pytest.raises(ValueError, match="counts up from zero"):
                await client.read_resource("a://log", **wanted)


async def test_an_endless_resource_is_read_only_as_far_as_asked(server, connect):
    made = []

    @server.resource("a://rows")
    def rows():
        try:
            for number in itertools.count():
                yield {"n": number}
        finally:
            made.append(number)

    async with connect(server) as client:
        read = await client.read_resource("a://rows", lines=range(1, 3))
    assert (read.text, made) == ('{"n":1}\n{"n":2}\n', [2])


@pytest.mark.parametrize("is_async", [False, True])
async def test_reading_stops_when_the_client_gives_up(server, is_async):
    stopped = threading.Event()

    def rows():
        try:
            yield from itertools.repeat("row\n")
        finally:
            stopped.set()

    async def rows_async():
        for row in rows():
            yield row

    server.resource("a://rows")(rows_async if is_async else rows)
    async with Client(server) as client:
        with pytest.raises(CallTimeout):
            await client.read_resource("a://rows", lines=range(2**50, 2**51), timeout=0.1)
        assert await asyncio.to_thread(stopped.wait, 30)


async def test_a_huge_file_is_sought_and_never_loaded(server, tmp_path):
    path, size, positions = tmp_path / "huge", 10 * MAX_READ_BYTES, []
    with path.open("wb") as file:
        file.write(b"first\n")
        file.seek(size)
        file.write(b"last")

    class Watched(io.FileIO):
        def read(self, count):
            positions.append(self.tell())
            return super().read(count)

    server.resource("a://huge", name="huge")(lambda: Watched(path))
    async with Client(server) as client:
        assert (await client.read_resource("a://huge", lines=1)).text == "first\n"
        end = range(size, size + 4)
        assert (await client.read_resource("a://huge", byte_range=end)).text == "last"
        assert positions == [0, size]
        with pytest.raises(MCPError, match="Ask for a range"):
            await client.read_resource("a://huge")
