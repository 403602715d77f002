import itertools
import threading
from typing import Literal

import pytest

from mcpyard import Client, MCPError
from mcpyard.types import Image, PromptMessage, PromptResult, Text

PICTURE = Image(b"png", "image/png")


def review(code: str, depth: int = 1, tags: list[str] = (), tone: Literal["kind", "curt"] = "kind"):
    """Review code.

    Args:
        code: The source.
    """
    return repr([code, depth, tags, tone])


async def test_arguments_arrive_typed(server, connect):
    server.prompt(review)
    async with connect(server) as client:
        [prompt] = await client.list_prompts()
        full = await client.get_prompt("review", {"code": "[1]", "depth": 2, "tags": ["a"]})
        blank = await client.get_prompt("review", {"code": "", "depth": "", "tone": ""})
    assert prompt.description == full.description == "Review code."
    described = [(a.name, a.required, a.description) for a in prompt.arguments[:2]]
    assert described == [("code", True, "The source."), ("depth", False, None)]
    assert full.text == "['[1]', 2, ['a'], 'kind']"
    assert blank.text == "['', 1, (), 'kind']"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "`code` is missing"),
        ({"code": "", "depth": "deep"}, '`depth`: Expected `int`.*got "deep"'),
        ({"code": "", "tone": "x"}, '`tone`: expected one of "curt", "kind"; got "x"'),
        ({"code": "", "dept": "1"}, "`dept` is not a known argument; known: code, depth"),
    ],
)
async def test_wrong_arguments(server, arguments, message):
    server.prompt(review)
    async with Client(server) as client:
        with pytest.raises(MCPError, match=message) as caught:
            await client.get_prompt("review", arguments)
    assert caught.value.code == -32602


@pytest.mark.parametrize(
    ("value", "role", "content"),
    [
        ("a", "user", Text("a")),
        ([PICTURE], "user", PICTURE),
        (PromptMessage("assistant", "a"), "assistant", Text("a")),
        ([{"role": "assistant", "content": "a"}], "assistant", Text("a")),
        ({"role": "user", "content": {"type": "text", "text": "a"}}, "user", Text("a")),
        (PromptResult([PromptMessage("user", PICTURE)]), "user", PICTURE),
    ],
)
async def test_what_a_prompt_may_return(server, value, role, content):
    server.prompt(lambda: value, name="it")
    async with Client(server) as client:
        assert (await client.get_prompt("it")).messages == [PromptMessage(role, content)]


async def test_completions(server, connect):
    server.prompt(review)
    server.resource("repo://{owner}/{name}", name="repo")(lambda owner, name: name)

    @server.completion("repo://{owner}/{name}", "name")
    async def names(typed, owner="nobody"):
        return [f"{owner}'s {typed}"]

    @server.completion("review", "depth")
    def depths(typed):
        assert threading.current_thread() is not threading.main_thread()
        yield from itertools.count()

    async with connect(server) as client:
        found = await client.complete("repo://{owner}/{name}", "name", "x", others={"owner": "ann"})
        assert (found.values, found.total) == (["ann's x"], 1)
        assert (await client.complete("repo://{owner}/{name}", "name")).values == ["nobody's "]
        endless = await client.complete("review", "depth")
        assert (len(endless.values), endless.values[1], endless.has_more) == (100, "1", True)
        assert (await client.complete("review", "tone", "K")).values == ["kind"]
        assert (await client.complete("review", "code")).values == []
        server.remove_prompt("review")
        with pytest.raises(MCPError, match="Unknown prompt"):
            await client.complete("review", "depth")
        server.prompt(review)
        assert (await client.complete("review", "depth")).values == []


def test_a_completion_for_nothing_is_refused(server):
    server.prompt(review)
    with pytest.raises(ValueError, match="no prompt or template 'reveiw'"):
        server.completion("reveiw", "code")(lambda typed: [])
    with pytest.raises(ValueError, match="no argument 'cod'"):
        server.completion("review", "cod")(lambda typed: [])
