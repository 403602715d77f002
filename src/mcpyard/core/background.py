"""Tasks that nobody awaits, kept alive, reported when they fail, and ended together."""

import asyncio
import logging
from collections.abc import Awaitable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

log = logging.getLogger("mcpyard")


class Background:
    """Unlike a task group, it can be closed from any task, and one failure ends nothing else."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.get_running_loop().create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("A background task failed.", exc_info=error)

    async def join(self, timeout: float | None = None) -> None:
        if others := self._tasks - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=timeout)

    def cancel(self) -> None:
        for task in self._tasks - {asyncio.current_task()}:
            task.cancel()

    async def close(self) -> None:
        self.cancel()
        await self.join()


def backoff(failures: int, first: float = 0.25, longest: float = 30.0) -> float:
    """Seconds to wait after this many failures in a row."""
    return float(min(first * 2 ** min(failures - 1, 16), longest))


async def within(seconds: float | None, work: Awaitable[T]) -> T:
    """Python 3.11's `wait_for` swallows a cancellation that comes just as the work ends."""
    async with asyncio.timeout(seconds):
        return await work
