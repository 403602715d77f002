"""A calculator. Try it with `mcpyard run examples/calculator.py`."""

import math
import statistics
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from mcpyard import Server, ToolError

server = Server("calculator", version="1.0.0")


def finite(number: float) -> float:
    if not math.isfinite(number):
        raise ToolError("The result is too large.")
    return number


@server.tool
def add(a: float, b: float) -> float:
    """Add two numbers."""
    return finite(a + b)


@server.tool
def subtract(a: float, b: float) -> float:
    """Subtract b from a."""
    return finite(a - b)


@server.tool
def multiply(a: float, b: float) -> float:
    """Multiply two numbers."""
    return finite(a * b)


@server.tool
def divide(dividend: float, divisor: float) -> float:
    """Divide one number by another.

    Args:
        dividend: The number to divide.
        divisor: What to divide it by. Not zero.
    """
    if divisor == 0:
        raise ToolError("The divisor must not be zero.")
    return finite(dividend / divisor)


@dataclass
class Summary:
    mean: float
    median: float
    deviation: float


@server.tool
def summarize(numbers: Annotated[list[float], Meta(min_length=1)]) -> Summary:
    """Give the mean, the median and the population standard deviation."""
    measures = statistics.mean, statistics.median, statistics.pstdev
    return Summary(*(finite(measure(numbers)) for measure in measures))


@server.resource("calculator://constants/{name}")
def constant(name: Literal["pi", "e", "tau"]) -> str:
    """A mathematical constant."""
    return str(getattr(math, name))


@server.prompt
def solve(problem: str) -> str:
    """Work through a problem with the calculator."""
    return f"Solve this step by step, and use the tools for all arithmetic: {problem}"


if __name__ == "__main__":
    server.run()
