"""Noticing edits to the configuration."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

# One `stat` at this pace costs less than a watcher's thread. It also sees through symbolic links,
# network drives and editors that save by renaming.
_POLL_SECONDS = 0.5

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
            await asyncio.sleep(_POLL_SECONDS / 5)
        if not settle or fingerprint(paths) == seen:
            known = seen
            yield
