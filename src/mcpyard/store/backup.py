"""A home's backup: one private ZIP file, with the database and the files that it needs."""

import os
import sqlite3
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

import msgspec
from msgspec import Struct

from mcpyard.auth.oauth.encryption import KEY_VARIABLE
from mcpyard.auth.owner import TOKEN_VARIABLE
from mcpyard.config.home import Home
from mcpyard.config.launch import variables_file
from mcpyard.core.faults import Conflict, NotFound
from mcpyard.store.database import known_revisions
from mcpyard.version import VERSION
from mcpyard.wire.errors import MCPError

DATABASE = "mcpyard.db"
SERVED = "served-configuration"  # The hub's file, if that is not the user's own.

_MANIFEST = "mcpyard-backup.json"
_FORMAT = 1
_MAX_MANIFEST_BYTES = 64 * 1024
_CHUNK_BYTES = 1024 * 1024
_PAGES_AT_ONCE = 1024
_STEPS_BETWEEN_SIGNS = 100_000

OnProgress = Callable[[str, int, int | None], None]
"""Gets what is being done, and how much is done and to do in all."""


class Manifest(Struct):
    format: int
    version: str
    created: datetime
    members: list[str]
    served: bytes | None = None  # Where that file was. A path need not be text.
    variables: list[str] = []  # Those that stood in for a file. Their values are not kept.


class _Format(Struct):
    format: int


class BadBackup(MCPError):
    """The file cannot be restored."""


def home_files(home: Home) -> dict[str, Path]:
    """By member name. No other name in an archive ever becomes a path."""
    files = [home.token_file, home.state / "credentials.key", home.config_file]
    return {file.name: file for file in (home.database_file, *files, variables_file(home))}


def back_up(home: Home, served: Path | None, target: Path, on_progress: OnProgress) -> Manifest:
    """The file is whole or absent, and replaces no other."""
    files = {name: file for name, file in home_files(home).items() if file.exists()}
    if served and served.resolve() != home.config_file.resolve():
        files[SERVED] = served
    if not files:
        raise NotFound(f"There is nothing to back up in {home.state}. Is MCPYARD_HOME right?")
    manifest = Manifest(
        _FORMAT,
        VERSION,
        datetime.now(UTC).replace(microsecond=0),
        list(files),
        os.fsencode(files[SERVED].absolute()) if SERVED in files else None,
        [name for name in (TOKEN_VARIABLE, KEY_VARIABLE) if os.environ.get(name, "").strip()],
    )
    taken = Conflict(f"{target} exists, and may be your only backup. Choose another name.")
    if os.path.lexists(target):
        raise taken
    try:
        # Beside the target, since the home's disk may be the one that is full.
        with tempfile.TemporaryDirectory(prefix=".mcpyard-", dir=target.parent) as folder:
            if DATABASE in files:
                files[DATABASE] = Path(folder, DATABASE)
                _snapshot(home.database_file, files[DATABASE], on_progress)
            _pack(manifest, files, draft := Path(folder, "draft"), on_progress)
            target.touch(0o600, exist_ok=False)  # Not every file system has hard links.
            draft.replace(target)
    except FileExistsError:
        raise taken from None
    except OSError as error:
        place = error.filename if error.filename in map(str, files.values()) else target
        raise MCPError(f"No backup was made. {place}: {error.strerror}.") from None
    except sqlite3.Error as error:
        raise MCPError(f"No backup was made of {home.database_file}: {error}.") from None
    return manifest


def _snapshot(file: Path, copy: Path, on_progress: OnProgress) -> None:
    with closing(sqlite3.connect(file)) as source, closing(sqlite3.connect(copy)) as target:
        # Within one read, writers neither wait for the copy nor make it start again.
        source.execute("BEGIN")
        source.execute("SELECT count(*) FROM sqlite_master").fetchall()
        source.backup(
            target,
            pages=_PAGES_AT_ONCE,
            progress=lambda _, left, total: on_progress("Copying", total - left, total),
        )
        _check(target, on_progress)


def _check(database: sqlite3.Connection, on_progress: OnProgress) -> None:
    database.set_progress_handler(lambda: on_progress("Checking", 0, None), _STEPS_BETWEEN_SIGNS)
    (verdict,) = database.execute("PRAGMA quick_check(1)").fetchone()
    if verdict != "ok":
        raise sqlite3.DatabaseError(f"the database is damaged ({' '.join(verdict.split())})")


def _pack(manifest: Manifest, files: dict[str, Path], draft: Path, on_progress: OnProgress) -> None:
    draft.touch(0o600)
    with draft.open("wb") as output:
        with zipfile.ZipFile(output, "w") as archive:
            archive.writestr(_MANIFEST, msgspec.json.encode(manifest))
            for name, file in files.items():
                member = zipfile.ZipInfo(name, manifest.created.timetuple()[:6])
                member.compress_type, member.external_attr = zipfile.ZIP_DEFLATED, 0o600 << 16
                with file.open("rb") as source, archive.open(member, "w", force_zip64=True) as sink:
                    _copy(source, sink, "Packing", file.stat().st_size, on_progress)
        output.flush()
        os.fsync(output)


def _copy(
    source: IO[bytes], sink: IO[bytes], step: str, size: int, on_progress: OnProgress
) -> None:
    while chunk := source.read(_CHUNK_BYTES):
        sink.write(chunk)
        on_progress(f"{step} (MiB)", source.tell() // _CHUNK_BYTES, size // _CHUNK_BYTES)


def unpack(file: Path, home: Home, folder: Path, on_progress: OnProgress) -> Manifest:
    """Leaves each member in the folder, once it is sure that this version can use them all."""
    with file.open("rb") as stream, _judging(file), zipfile.ZipFile(stream) as archive:
        if _MANIFEST not in archive.namelist():
            raise BadBackup(f"{file} was not made by `mcpyard database backup`.")
        with archive.open(_MANIFEST) as member:
            text = member.read(_MAX_MANIFEST_BYTES)
        if msgspec.json.decode(text, type=_Format).format > _FORMAT:
            raise _newer(file)
        manifest = msgspec.json.decode(text, type=Manifest)
        if sorted(archive.namelist()) != sorted([_MANIFEST, *manifest.members]):
            raise ValueError("its contents are not those that it lists")
        if strange := set(manifest.members) - {*home_files(home), SERVED}:
            raise ValueError(f"it holds {min(strange)[:80]!r}, which no backup does")
        for name in manifest.members:
            (folder / name).touch(0o600)
            with archive.open(name) as source, (folder / name).open("wb") as sink:
                _copy(source, sink, "Unpacking", archive.getinfo(name).file_size, on_progress)
        if DATABASE in manifest.members:
            with closing(sqlite3.connect(folder / DATABASE)) as database:
                _check(database, on_progress)
                revisions = database.execute("SELECT version_num FROM alembic_version").fetchall()
            if any(revision not in known_revisions() for (revision,) in revisions):
                raise _newer(file)
    return manifest


def _newer(file: Path) -> BadBackup:
    return BadBackup(f"{file} is from a newer mcpyard. Upgrade this one.")


@contextmanager
def _judging(file: Path) -> Iterator[None]:
    try:
        yield
    # `zipfile` raises RuntimeError for a password, or a compression that it lacks.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, sqlite3.Error) as e:
        raise BadBackup(f"{file} is damaged, or is no backup: {e}. Try an earlier one.") from None
