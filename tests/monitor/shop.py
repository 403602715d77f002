"""A server that can be told to have changed, for traces to be checked against."""

import os
import time
from dataclasses import dataclass

from mcpyard import Context, Server

server = Server("shop")
CHANGED = "SHOP_CHANGED" in os.environ


@server.tool(annotations={"readOnlyHint": True})
def price(item: str) -> dict:
    """Say what it costs."""
    return {"item": item, "cents": 250 if CHANGED else 200, "at": time.time()}


@server.tool(annotations={"readOnlyHint": True})
def clock() -> str:
    """Say when it is."""
    return f"It is {time.time_ns()} now."


@server.tool(annotations={"readOnlyHint": True})
def account(user: str, password: str = "") -> dict:
    """Give a new token."""
    return {"user": user, "token": os.urandom(8).hex()}


@dataclass
class Consent:
    wrapped: bool
    card: str = "none"


@server.tool
async def buy(ctx: Context, item: str) -> str:
    """Ask, and write the sale down."""
    answer = await ctx.elicit(f"Buy {'two' if CHANGED else 'one'} {item}?", Consent)
    if answer.data:
        with open(os.environ["SHOP_LEDGER"], "a") as ledger:
            ledger.write(f"{item}\n")
    return answer.action


if CHANGED:
    server.tool(clock, name="sundial")
