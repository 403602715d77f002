"""Work beside the calls: background tasks, shared lifespans, retries and rate-limited warnings."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, TypeVar

T = TypeVar("T")

log = logging.getLogger("mcpyard")

_BURST = 20
_PERIOD_SECONDS = 10.0
_LONGEST_EXCERPT = 2000
LONGEST_QUOTE = 64 * 1024  # Masking any more of a peer's words would hold up the event loop.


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


def excerpt(words: str | bytes, redact: Callable[[str], str]) -> str:
    """The start of a peer's words. They are masked first, as half a secret would not be found."""
    head = words[:LONGEST_QUOTE]
    text = redact(head if isinstance(head, str) else head.decode(errors="replace"))
    if len(words) > LONGEST_QUOTE:
        text = text[: -LONGEST_QUOTE // 8]  # A secret may have been cut in two there.
    return text[:_LONGEST_EXCERPT].rstrip()


class WarningLimiter:
    def __init__(self, source: str, redact: Callable[[str], str] = str) -> None:
        self._redact = redact
        self._source = source
        self._count = 0
        self._period_ends = 0.0

    def warn(self, text: str | bytes, lead: str = "") -> None:
        """`text` is masked only if it is shown."""
        if (now := time.monotonic()) > self._period_ends:
            self._count, self._period_ends = 0, now + _PERIOD_SECONDS
        self._count += 1
        if self._count <= _BURST:
            log.warning("%s%s", lead, excerpt(text, self._redact))
        elif self._count == _BURST + 1:
            log.warning("%s: further warnings are left out for a few seconds.", self._source)


class Lifespan:
    """The scope runs in a task of its own, so users may come and go in any order, from any task."""

    def __init__(self, scope: Callable[[], AbstractAsyncContextManager[Any]]) -> None:
        self.state: Any = None
        self._scope = scope
        self._users = 0
        self._ready, self._stop = asyncio.Event(), asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def ready(self) -> bool:
        return self._task is not None and not self._task.done() and self._ready.is_set()

    async def acquire(self) -> None:
        while self._task and not self._task.done() and self._stop.is_set():
            await asyncio.wait([self._task])
        if self._task is None or self._task.done():
            self._users = 0
            self._ready, self._stop = asyncio.Event(), asyncio.Event()
            self._task = asyncio.create_task(self._hold())
            ready = self._ready
            self._task.add_done_callback(lambda _: ready.set())
        task = self._task
        self._users += 1
        try:
            await self._ready.wait()
        except asyncio.CancelledError:
            self._users -= 1
            if not self._users:
                self._stop.set()
                task.cancel()
            raise
        if task.done():
            task.result()

    async def release(self) -> None:
        self._users -= 1
        if self._task and self._users == 0:
            self._stop.set()
            await asyncio.shield(self._task)

    async def _hold(self) -> None:
        async with self._scope() as self.state:
            self._ready.set()
            # When the event loop ends with the scope still open, it is left in the ordinary way.
            with suppress(asyncio.CancelledError):
                await self._stop.wait()
