"""A server with a little of everything that the protocol has."""

import asyncio
import os
from collections import Counter
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from mcpyard import Context, MCPError, Server, ToolError
from mcpyard.types import Audio, Image, ResourceLink

server = Server("kitchen", version="1.2.3", instructions="Mind the stove.", page_size=5)
counts = Counter()
changed = asyncio.Condition()
note = "first"


async def count(event):
    async with changed:
        counts[event] += 1
        changed.notify_all()


@server.tool
async def echo(text: str) -> str:
    """Return the text."""
    return text


@dataclass
class Sum:
    total: int


@server.tool
def add(a: int, b: int = 1) -> Sum:
    """Add two numbers."""
    return Sum(a + b)


@server.tool
async def process() -> dict:
    """Say which process this is, and where."""
    return {"pid": os.getpid(), "cwd": os.getcwd(), "env": dict(os.environ)}


@server.tool
async def media():
    """Return each kind of content."""
    link = ResourceLink("kitchen://note", "note")
    return ["text", Image(b"png", "image/png"), Audio(b"wav", "audio/wav"), link]


@server.tool
async def work(ctx: Context, label: str = "") -> str:
    """Report progress and log."""
    ctx.progress(1, 2, f"half {label}".strip())
    ctx.log("quiet", "debug")
    ctx.log("loud", "warning")
    ctx.progress(2, 2)
    return "done"


@dataclass
class Order:
    dish: Literal["soup", "pie"]
    extras: list[Literal["salt", "bread"]]


@server.tool
async def order(ctx: Context, label: str = "") -> str:
    """Report progress, then ask the user."""
    await count("order")
    ctx.progress(1, message=label)
    answer = await ctx.elicit(f"What will it be? {label}".strip(), Order)
    ctx.progress(2, message=label)
    return f"{answer.data.dish} with {answer.data.extras}" if answer.data else answer.action


@server.tool
async def muse(ctx: Context, about: str = "soup", after: str | None = None) -> str:
    """Ask the model, perhaps only after some event."""
    if after:
        await wait_for(after)
    await count("muse")
    return (await ctx.sample(f"Muse on {about}.")).text


@server.tool
async def sign_in(ctx: Context) -> bool:
    """Send the user to a page."""
    return await ctx.elicit_url("Sign in.", "https://example.com/sign-in")


@server.tool
async def where(ctx: Context) -> str:
    """Name the client's roots."""
    return " ".join(root.uri for root in await ctx.roots()) if ctx.can("roots") else "none"


@server.tool
async def hang(ctx: Context, ask: bool = False):
    """Go on until cancelled."""
    await count("hang")
    ctx.progress(0)
    try:
        if ask:
            await ctx.sample("Never mind.")
            await count("hang answered")
        await asyncio.Event().wait()
    finally:
        await count("hang ended")


@server.tool
async def wait_for(event: str, times: int = 1, announce: str | None = None) -> int:
    """Wait until something has happened that often, and return how often it has."""
    if announce:
        await count(announce)
    async with changed:
        await changed.wait_for(lambda: counts[event] >= times)
    return counts[event]


@server.tool
async def signal(event: str):
    """Let those go on who wait for this."""
    await count(event)


@server.tool(task="required")
async def bake(ctx: Context) -> str:
    """Run as a task, and ask from inside it."""
    return "baked" if await ctx.confirm("Is the oven hot?") else "raw"


@server.tool
async def regional(region: Annotated[str, Meta(extra_json_schema={"x-mcp-header": "Region"})]):
    """Want the argument in a header too."""
    return region


@server.tool
async def fail(code: int | None = None):
    """Fail as a tool or, given a code, as a request."""
    raise ToolError("Burnt.") if code is None else MCPError("Refused.", code, {"why": "asked to"})


@server.tool
async def grow(name: str):
    """Add a tool."""
    server.tool(echo, name=name)


@server.tool
async def write_note(text: str):
    """Change the note."""
    global note
    note = text
    server.resource_updated("kitchen://note")


@server.resource("kitchen://note")
def read_note() -> str:
    """A note."""
    return note


@server.resource("kitchen://shelf/{number}")
def shelf(number: int) -> str:
    """A shelf."""
    return f"shelf {number}"


@server.completion("kitchen://shelf/{number}", "number")
def shelves(typed: str):
    return [f"{typed}0", f"{typed}1"]


@server.prompt
def recipe(dish: Literal["soup", "salad", "pie"]) -> str:
    """Ask for a recipe."""
    return f"How do I make {dish}?"
