"""Getting off the event loop, and back onto it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

WORKER_THREADS = 64


@cache
def _workers() -> ThreadPoolExecutor:
    """The loop's own pool is small, and name lookups would queue in it behind slow tools."""
    return ThreadPoolExecutor(WORKER_THREADS, "mcpyard")


async def in_thread(work: Callable[[], T]) -> T:
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(_workers(), copy_context().run, _guarded, work)


def _guarded(work: Callable[[], T]) -> T:
    try:
        return work()
    except StopIteration as error:  # A future cannot hold it, and would never be done.
        raise RuntimeError("The function raised StopIteration.") from error


def on_loop(loop: asyncio.AbstractEventLoop, function: Any, *arguments: Any) -> None:
    """Call it now if this is the loop's thread, and otherwise have the loop call it."""
    try:
        here = asyncio.get_running_loop()
    except RuntimeError:
        here = None
    if here is loop:
        function(*arguments)
    elif not loop.is_closed():
        loop.call_soon_threadsafe(function, *arguments)
