"""What detection found last time, so that it is not paid for at every start.

One small file for each server, named by a digest of its settings. Any of them may be deleted.
"""

import hashlib
import time
from contextlib import suppress
from pathlib import Path

_LIFETIME_SECONDS = 7 * 24 * 3600  # After that, a server that was upgraded is noticed.


class EraCache:
    def __init__(self, folder: Path, settings: bytes) -> None:
        self._path = folder / hashlib.sha256(settings).hexdigest()[:32]

    def recall(self) -> tuple[str | None, str | None]:
        """The transport and the revision, or None for each."""
        with suppress(OSError, ValueError):
            if time.time() - self._path.stat().st_mtime < _LIFETIME_SECONDS:
                transport, revision = self._path.read_text().split()
                return transport, revision
        return None, None

    def remember(self, transport: str, revision: str) -> None:
        if self.recall() == (transport, revision):
            return
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            for entry in self._path.parent.iterdir():
                if time.time() - entry.stat().st_mtime > _LIFETIME_SECONDS:
                    entry.unlink()
            self._path.write_text(f"{transport} {revision}\n")

    def forget(self) -> None:
        with suppress(OSError):
            self._path.unlink()
