"""A server whose calls leave a mark in the file that LEDGER names, which outlives any hub."""

import asyncio
import os
from pathlib import Path

from mcpyard import Context, Server

server = Server("ledger")
LEDGER = Path(os.environ["LEDGER"])


def mark(entry):
    with LEDGER.open("a") as file:
        file.write(f"{entry}\n")


@server.tool
async def write(entry: str, until: str | None = None) -> str:
    """Make an entry, and return once the entry `until` is there too."""
    mark(entry)
    try:
        while until and until not in LEDGER.read_text().splitlines():
            await asyncio.sleep(0.02)
    except asyncio.CancelledError:
        mark(f"{entry} cancelled")
        raise
    return f"wrote {entry}"


server.tool(write, name="set", annotations={"idempotentHint": True})
server.tool(write, name="guarded")
server.tool(write, name="forbidden")


@server.tool
async def muse(ctx: Context, wishes: dict | None = None) -> str:
    """Ask a model, and say which answered."""
    return (await ctx.sample("Muse.", model_preferences=wishes)).model


@server.resource("ledger://rules")
def rules() -> str:
    return "Every entry is made once."


@server.prompt
def check(month: str) -> str:
    return f"Check {month}."


server.completion("check", "month")(lambda typed: ["March"])
