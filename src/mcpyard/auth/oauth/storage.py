"""Where logins are kept. The hub passes in its database; these two serve other programs."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Protocol

from mcpyard.config.home import write_private
from mcpyard.wire.errors import MCPError

LOCK_SECONDS = 60  # Longer than any request that is made under a lock.


class UnreadableLogin(MCPError):
    """A login is stored, but cannot be read. A new one would mend that."""


class Storage(Protocol):
    async def load(self, key: str) -> str | None: ...

    async def save(self, key: str, text: str) -> None: ...

    def lock(self, key: str) -> AbstractAsyncContextManager[object]:
        """Held from reading a refresh token until its successor is saved."""


class MemoryStorage:
    def __init__(self) -> None:
        self._texts: dict[str, str] = {}
        self._locks: dict[str, asyncio.Lock] = {}

    async def load(self, key: str) -> str | None:
        return self._texts.get(key)

    async def save(self, key: str, text: str) -> None:
        self._texts[key] = text

    def lock(self, key: str) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())


class FolderStorage:
    """Files that only their owner can read, which any number of processes may share."""

    def __init__(self, folder: str | Path) -> None:
        self._folder = Path(folder).expanduser().absolute()

    async def load(self, key: str) -> str | None:
        file = self._folder / f"{key}.json"
        with self._explaining():
            return file.read_text("utf-8", "replace") if file.exists() else None

    async def save(self, key: str, text: str) -> None:
        with self._explaining():
            await asyncio.to_thread(write_private, self._folder / f"{key}.json", text.encode())

    @asynccontextmanager
    async def lock(self, key: str) -> AsyncIterator[None]:
        from filelock import AsyncFileLock

        with self._explaining():
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            async with AsyncFileLock(self._folder / f"{key}.lock", timeout=LOCK_SECONDS):
                yield

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MCPError(f"Logins cannot be kept in {self._folder}: {error}") from None
