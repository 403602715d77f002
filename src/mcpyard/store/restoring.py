"""Putting a backup in the place of a home's state, which is kept aside."""

import filecmp
import os
import shutil
import sqlite3
import tempfile
import time
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from pathlib import Path

import sqlalchemy as sa
from msgspec import Struct

from mcpyard.config.home import Home
from mcpyard.core.faults import Conflict
from mcpyard.store.backup import DATABASE, SERVED, Manifest, OnProgress, home_files, unpack
from mcpyard.store.clock import begin_writing
from mcpyard.store.runs import cancel_unfinished
from mcpyard.store.sqlite import error_code, opening_lock
from mcpyard.store.tables.hub import approvals
from mcpyard.wire.errors import MCPError

_JOURNALS = ("-wal", "-shm", "-journal")  # Left beside another database, they would corrupt it.
_CLOSING_SECONDS = 2


class Restored(Struct):
    manifest: Manifest
    files: dict[str, Path]  # Those that were written, by member name.
    kept: Path | None  # The folder with what they replaced.
    revived: list[str]  # Tokens that the replaced database did not have.


def restore(
    file: Path,
    home: Home,
    config: Path | None,
    served: Path | None,
    without_hub: AbstractContextManager[object],
    on_progress: OnProgress,
) -> Restored:
    """All of it or nothing. `without_hub` is entered once the backup is known to be good.

    `config` is where the user wants the served configuration, and `served` the running hub's.
    """
    try:
        home.state.mkdir(mode=0o700, parents=True, exist_ok=True)
        with ExitStack() as stack:
            folder = _scratch_folder(home.state, stack)
            manifest = unpack(file, home, folder, on_progress)
            places = home_files(home)
            if SERVED in manifest.members:
                former = Path(os.fsdecode(manifest.served or b""))
                # A backup alone cannot have a file written outside the home.
                is_safe = former == served or _is_same(folder / SERVED, former)
                spare = home.settings / f"restored{former.suffix}"
                places[SERVED] = config or (former if is_safe else spare)
            targets = {
                name: places[name].resolve()  # A link to the file stays one.
                for name in manifest.members
                if name == DATABASE or not _is_same(folder / name, places[name])
            }
            tokens = _tokens(folder / DATABASE)
            drafts = {n: _draft(folder / n, target, home, stack) for n, target in targets.items()}
            with without_hub, opening_lock(home.database_file):
                _refuse_if_open(home.database_file)
                before = _tokens(home.database_file)
                kept = _replace(drafts, targets, home)
    except OSError as error:
        reason = f"{error.filename or home.state}: {error.strerror or error}"
        raise MCPError(f"Nothing was restored. {reason.rstrip('.')}.") from None
    revived = sorted(name for name, _ in tokens - before) if kept else []
    return Restored(manifest, targets, kept, revived)


def drop_pending_work(connection: sa.Connection) -> int:
    """It may have been done since the backup, and must not be done twice. Counts the runs."""
    begin_writing(connection)
    connection.execute(approvals.delete())
    return cancel_unfinished(connection, "It was unfinished in a backup that was restored.")


def _scratch_folder(parent: Path, stack: ExitStack) -> Path:
    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".restore-", dir=parent)))


def _is_same(new: Path, old: Path) -> bool:
    return old.is_file() and filecmp.cmp(new, old, shallow=False)


def _has_content(database: Path) -> bool:
    """SQLite deletes the journal of an empty file, and that may be all that is left."""
    return database.exists() and database.stat().st_size > 0


def _tokens(file: Path) -> set[tuple[str, str]]:
    if _has_content(file):
        with suppress(sqlite3.Error), closing(sqlite3.connect(file)) as database:
            return set(database.execute("SELECT name, digest FROM tokens"))
    return set()


def _draft(new: Path, target: Path, home: Home, stack: ExitStack) -> Path:
    """Beside the target, so that all that is left to do is a rename."""
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = Path(shutil.move(new, _scratch_folder(target.parent, stack) / new.name))
    with draft.open("r+b") as stream:
        os.fsync(stream)
    if new.name == SERVED and target.exists():
        shutil.copymode(target, draft)
    if os.name == "posix" and os.geteuid() == 0:  # Or the service's user could not read it.
        owner = (target if target.exists() else home.state).stat()
        os.chown(draft, owner.st_uid, owner.st_gid)
    return draft


def _refuse_if_open(file: Path) -> None:
    """A hub that had it open would go on with the old file, and trust the tokens in it."""
    if not _has_content(file):
        return
    try:
        with closing(sqlite3.connect(file, timeout=_CLOSING_SECONDS)) as database:
            database.execute("PRAGMA locking_mode=EXCLUSIVE")
            database.execute("BEGIN EXCLUSIVE")
    except sqlite3.Error as error:  # A damaged one is what a restore is for.
        if error_code(error) == sqlite3.SQLITE_BUSY:
            raise Conflict(
                f"Nothing was restored: another process has {file} open. Close any other hub, "
                "`mcpyard inspect` and the clients that run `mcpyard serve --stdio`, and try again."
            ) from None


def _replace(drafts: dict[str, Path], targets: dict[str, Path], home: Home) -> Path | None:
    replica_id = time.strftime("before-restore-%Y%m%d-%H%M%S-")
    kept = Path(tempfile.mkdtemp(prefix=replica_id, dir=home.state))
    old = dict(targets)
    if database := targets.get(DATABASE):
        old |= {DATABASE + ending: Path(f"{database}{ending}") for ending in _JOURNALS}
    with ExitStack() as undoing:
        undoing.callback(kept.rmdir)
        for name, file in old.items():
            if file.exists():
                shutil.move(file, kept / name)
                undoing.callback(shutil.move, kept / name, file)
        for name, draft in drafts.items():
            draft.replace(targets[name])
            undoing.callback(targets[name].unlink)
        undoing.pop_all()
    if not any(kept.iterdir()):
        kept.rmdir()
        return None
    for name, file in home_files(home).items():  # So that the folder is a whole home.
        if name not in targets and name != DATABASE:
            with suppress(OSError):
                shutil.copy2(file, kept / name)
    return kept
