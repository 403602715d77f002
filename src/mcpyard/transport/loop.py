"""Running a program's main coroutine on the fastest event loop that the platform has."""

import asyncio
import sys
from collections.abc import Callable, Coroutine
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

_TRIM_SECONDS = 2.0


def run(main: Coroutine[Any, Any, T]) -> T:
    if sys.platform == "win32":
        return asyncio.run(main)
    import uvloop

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.get_loop().call_later(_TRIM_SECONDS, _return_freed_memory)
        return runner.run(main)


def _return_freed_memory() -> None:
    """glibc raises its mmap threshold to fit large messages, and then keeps what they used.

    Fixing the threshold would free them at once, but doubles the cost of each.
    """
    if trim := _malloc_trim():
        trim(0)
        asyncio.get_running_loop().call_later(_TRIM_SECONDS, _return_freed_memory)


@cache
def _malloc_trim() -> Callable[[int], int] | None:
    try:
        import ctypes

        trim = ctypes.CDLL(None).malloc_trim
    except (ImportError, OSError, AttributeError):
        return None
    trim.argtypes = [ctypes.c_size_t]
    return trim
