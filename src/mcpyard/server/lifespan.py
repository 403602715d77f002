"""A server's start-up and clean-up, shared by everything that uses the server at once."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any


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
