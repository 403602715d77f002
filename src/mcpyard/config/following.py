"""Noticing edits to the configuration."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from pathlib import Path

from mcpyard.config.home import Home

log = logging.getLogger("mcpyard")

# One `stat` at this pace costs less than a watcher's thread. It also sees through symbolic links,
# network drives and editors that save by renaming.
_POLL_SECONDS = 0.5
_GLANCE_SECONDS = 0.1
STILL_SECONDS = 3.0  # A file that is unchanged for this long is taken to be finished.

Fingerprint = list[tuple[int, int, int] | None]


def fingerprint(paths: Sequence[Path]) -> Fingerprint:
    def of(path: Path) -> tuple[int, int, int] | None:
        try:
            status = path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    return [of(path) for path in paths]


async def edits(
    paths: Sequence[Path], known: Fingerprint, *, settle: bool = True
) -> AsyncIterator[None]:
    """Yields each time the files have changed and, to `settle`, then stayed so for a moment."""
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        if (seen := fingerprint(paths)) == known:
            continue
        if settle:
            await asyncio.sleep(_GLANCE_SECONDS)
        if not settle or fingerprint(paths) == seen:
            known = seen
            yield


async def stays_still(paths: Sequence[Path], known: Fingerprint) -> bool:
    """False as soon as one of the files changes."""
    deadline = time.monotonic() + STILL_SECONDS
    while fingerprint(paths) == known:
        if time.monotonic() >= deadline:
            return True
        await asyncio.sleep(_GLANCE_SECONDS)
    return False


def wait_until_still(path: Path) -> None:
    """For a start, when only its modification time says whether a file is still being written."""
    while status := fingerprint([path])[0]:
        age = max(time.time() - status[2] / 1e9, 0)
        if age >= STILL_SECONDS:
            return
        log.warning("%s has just changed. Waiting for its writer to finish.", path)
        time.sleep(STILL_SECONDS - age)
        if fingerprint([path]) == [status]:
            return


def mark_as_finished(home: Home) -> None:
    """Tell a hub that a command has saved the user's own file whole, so that it need not wait."""
    with suppress(OSError):  # The edit then takes effect a little later.
        _mark(home).write_text(str(fingerprint([home.config_file])))


def is_marked_as_finished(home: Home, seen: Fingerprint) -> bool:
    try:
        return _mark(home).read_bytes() == str(seen).encode()
    except OSError:
        return False


def _mark(home: Home) -> Path:
    return home.state / "last-edit"
