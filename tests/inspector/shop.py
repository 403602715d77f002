"""A server whose arguments need a real form."""

from dataclasses import dataclass, field
from typing import Literal

from mcpyard import Server

server = Server("shop", version="2.1.0", instructions="Orders are final once they are shipped.")


@dataclass
class Item:
    product: str
    quantity: int = 1


@dataclass
class Address:
    city: str
    postcode: str | None = None


@dataclass
class Order:
    items: list[Item] = field(default_factory=list)
    address: Address | None = None
    shipping: str = ""
    gift: bool = False


@server.tool
def place_order(
    items: list[Item],
    address: Address,
    shipping: Literal["standard", "express"] = "standard",
    gift: bool = False,
) -> Order:
    """Place an order, and return it as it was understood.

    Args:
        items: What to send.
        address: Where to send it.
    """
    return Order(items, address, shipping, gift)


@server.tool
def refund(order: int) -> str:
    """Give the money for an order back."""
    return f"Order {order} is refunded."


@server.tool
def stock(product: str):
    """Start to sell a product, with a tool of its own."""
    server.tool(lambda: 3, name=f"count_{product}", description=f"Count the {product} in stock.")
