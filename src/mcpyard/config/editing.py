"""Saving a change to someone's file: whole or not at all, one at a time, and with a backup."""

import glob
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from mcpyard.config.documents import Document, read_bytes
from mcpyard.config.home import Home, write_private
from mcpyard.wire.errors import ConfigError

_RECENT_BACKUPS = 4  # Kept besides the first, which holds the file as it was before mcpyard.
_LOCK_SECONDS = 60


@contextmanager
def editing(home: Home) -> Iterator[None]:
    """Held from reading a file to saving it, so that no command undoes another's change."""
    try:
        home.state.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(home.state / "edit.lock", timeout=_LOCK_SECONDS):
            yield
    except Timeout:
        raise ConfigError("Another mcpyard command is still editing. Try again.") from None
    except OSError as error:
        place = error.filename or "A file"
        raise ConfigError(f"{place} cannot be written: {error.strerror}.") from None


def save(before: Document, after: Document, *, private: bool = False) -> Path | None:
    """Returns the backup, if there was something to keep. A new file is always private."""
    if after.raw == before.raw:
        return None
    target = Path(os.path.realpath(before.path))
    if not target.exists():
        write_private(target, after.raw, replace=False)
        return None
    status = target.stat()
    if not (status.st_mode & stat.S_IWUSR and os.access(target, os.W_OK)):
        raise ConfigError(f"{before.path} is read-only. Nothing was changed.")
    backup = _back_up(before)
    descriptor, draft = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(after.raw)
            file.flush()
            os.fsync(descriptor)
            made = os.fstat(descriptor)
        if (made.st_uid, made.st_gid) != (status.st_uid, status.st_gid):
            os.chown(draft, status.st_uid, status.st_gid)
        os.chmod(draft, stat.S_IMODE(status.st_mode) & (0o700 if private else 0o7777))
        # The client knows nothing of our lock, and may have saved the file meanwhile.
        if read_bytes(target) != before.raw:
            raise ConfigError(f"Another program has just changed {before.path}. Try again.")
        os.replace(draft, target)
    finally:
        Path(draft).unlink(missing_ok=True)
    return backup


def _back_up(document: Document) -> Path:
    """Beside the path, not its target: a link often leads into a repository of dotfiles."""
    stem = f"{document.path.name}.mcpyard-"
    found = document.path.parent.glob(f"{glob.escape(stem)}*.bak")
    numbers = sorted(int(n) for p in found if (n := p.stem.removeprefix(stem)).isdecimal())
    numbers.append(max(numbers, default=0) + 1)
    backups = [document.path.with_name(f"{stem}{number}.bak") for number in numbers]
    write_private(backups[-1], document.raw)
    for old in backups[1:-_RECENT_BACKUPS]:
        old.unlink(missing_ok=True)
    return backups[-1]
