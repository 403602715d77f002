"""Running a program's main coroutine on the fastest event loop that the platform has."""

import asyncio
import os
import sys
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

# Options of glibc's `mallopt`, and their values.
_TRIM_THRESHOLD = -1, 4 * 1024 * 1024
_MMAP_THRESHOLD = -3, 1024 * 1024


def run(main: Coroutine[Any, Any, T]) -> T:
    if sys.platform == "win32":
        return asyncio.run(main)
    import uvloop

    _return_freed_memory()
    return uvloop.run(main)


def _return_freed_memory() -> None:
    """Left alone, glibc raises its thresholds to fit the largest message, and keeps that memory."""
    with suppress(ImportError, OSError, ValueError):
        if os.confstr("CS_GNU_LIBC_VERSION"):
            import ctypes

            for option in (_TRIM_THRESHOLD, _MMAP_THRESHOLD):
                ctypes.CDLL(None).mallopt(*option)
