"""The note by which commands find the hub that is running."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec
from filelock import FileLock, Timeout
from msgspec import Struct

from mcpyard.config.home import Home, write_private

DEFAULT_PORT = 7337


class RunningHub(Struct):
    origin: str  # Plain HTTP, even if the hub serves TLS elsewhere.
    pid: int
    door: int  # The port of the local door.
    secret: str  # What opens it.


def _lock(home: Home) -> FileLock:
    return FileLock(home.hub_file.with_suffix(".lock"), thread_local=False)


@contextmanager
def announced(home: Home, hub: RunningHub) -> Iterator[bool]:
    """Yields whether this is now the home's hub. The first one to run is, until it ends."""
    lock = _lock(home)
    try:
        home.state.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock.acquire(timeout=0.2)  # A command that is only looking holds it for a moment.
        write_private(home.hub_file, msgspec.json.encode(hub))
    except (Timeout, OSError):
        lock.release()
    try:
        yield lock.is_locked
    finally:
        if lock.is_locked:
            home.hub_file.unlink(missing_ok=True)
            lock.release()


def running_hub(home: Home) -> RunningHub | None:
    """The lock tells a live hub from a killed one, whose port may now be someone else's."""
    if not home.hub_file.exists():
        return None
    try:
        with _lock(home).acquire(timeout=0):
            home.hub_file.unlink(missing_ok=True)
    except Timeout:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(home.hub_file.read_bytes(), type=RunningHub)
    return None
