"""`mcpyard registry`."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from mcpyard.cli import enabling
from mcpyard.cli.managing import Yard, manage, one_line, plain, release, report
from mcpyard.cli.progress import Display
from mcpyard.cli.terminal import json_option, say, show
from mcpyard.config.documents import decoded, read_bytes
from mcpyard.registry.entries import MAX_PAGE, Entries, Entry, Page, Query, StatusChange
from mcpyard.registry.errors import Invalid, converted, parsed
from mcpyard.registry.resolving import ways_of
from mcpyard.registry.validation import checked_document, read_document
from mcpyard.wire.errors import MCPError
from mcpyard.wire.types import Progress

_MAX_FILE_BYTES = 1024 * 1024
_TOKEN_VARIABLE = "MCPYARD_SYNC_TOKEN"  # noqa: S105

_entry_argument = click.argument("entry", metavar="NAME[@VERSION]")
_file_argument = click.argument(
    "file", default="server.json", type=click.Path(path_type=Path, allow_dash=True)
)
_deleted_option = click.option("--deleted", is_flag=True, help="Include what is deleted.")
_message_option = click.option("-m", "--message", help="The reason, for those who use it.")


@click.group(commands=[enabling.enable, enabling.disable, enabling.enabled])
def registry() -> None:
    """Publish, find and enable servers."""


def _listing(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        json_option,
        _deleted_option,
        click.option("--all-versions", is_flag=True, help="Not only the latest."),
        click.option("--cursor", default="", help="Go on after an earlier page."),
        click.option("--limit", type=click.IntRange(1, MAX_PAGE), default=50, show_default=True),
    ):
        command = option(command)
    return command


@registry.command("list")
@_listing
def list_(**options: Any) -> None:
    """List the entries."""
    _list("", **options)


@registry.command()
@click.argument("words", nargs=-1, required=True)
@_listing
def search(words: tuple[str, ...], **options: Any) -> None:
    """List the entries that have all the words in their name, title or description."""
    _list(" ".join(words), **options)


def _list(
    text: str, limit: int, cursor: str, all_versions: bool, deleted: bool, as_json: bool
) -> None:
    version = "" if all_versions or deleted else "latest"  # What is deleted is never the latest.
    query = Query(text=text, limit=limit, cursor=cursor, version=version, include_deleted=deleted)
    page = manage(lambda yard: Entries(yard.database).page(query))
    _show_page(page, as_json=as_json)
    if page.metadata.next_cursor:
        say(f"For more, add --cursor {page.metadata.next_cursor}")


def _show_page(page: Page, *, as_json: bool) -> None:
    report(page, "\n".join(map(_line, page.servers)) or "No entry was found.", as_json=as_json)


def _line(entry: Entry) -> str:
    server, standing = read_document(bytes(entry.server)), entry.meta.standing
    kinds = ["bundle"] if server.meta.bundle else list(ways_of(server))
    traits = kinds + [standing.status] * (standing.status != "active")
    label = f" ({', '.join(traits)})" if traits else ""
    return one_line(f"{server.name}@{server.version}{label}: {server.description}")


@registry.command("show")
@_entry_argument
@_deleted_option
@json_option
def show_entry(entry: str, deleted: bool, as_json: bool) -> None:
    """Show one version, by default the latest."""
    name, version = release(entry)
    found = manage(
        lambda yard: Entries(yard.database).get(name, version or "latest", with_deleted=deleted)
    )
    standing, origin = found.meta.standing, found.meta.origin
    lines = [
        _line(found),
        *([one_line(f"Note: {standing.status_message}")] if standing.status_message else []),
        f"Published on {standing.published_at:%Y-%m-%d}" + f" at {origin}" * bool(origin),
        json.dumps(plain(found.server), indent=2, ensure_ascii=False),
    ]
    report(found, "\n".join(lines), as_json=as_json)


@registry.command()
@click.argument("name")
@_deleted_option
@json_option
def versions(name: str, deleted: bool, as_json: bool) -> None:
    """List an entry's versions, the most recently published first."""
    page = manage(lambda yard: Entries(yard.database).history(name, with_deleted=deleted))
    _show_page(page, as_json=as_json)


def _read(file: Path) -> Any:
    is_piped = str(file) == "-"
    raw = sys.stdin.buffer.read(_MAX_FILE_BYTES) if is_piped else read_bytes(file, _MAX_FILE_BYTES)
    try:
        data = parsed(decoded(file, raw))
        checked_document(data)
    except Invalid as error:
        raise MCPError(f"{'The input' if is_piped else file}: {error.message}") from None
    return data


@registry.command()
@_file_argument
@click.option("--dry-run", is_flag=True, help="Only check the file.")
@json_option
def publish(file: Path, dry_run: bool, as_json: bool) -> None:
    """Add the version that a server.json describes. Nothing is run or contacted."""
    data = _read(file)
    if dry_run:
        report({"server": data}, f"{file} is valid.", as_json=as_json)
    else:
        entry = manage(lambda yard: Entries(yard.database).publish(data))
        report(entry, f"Published {_line(entry)}", as_json=as_json)


@registry.command()
@_file_argument
@json_option
def update(file: Path, as_json: bool) -> None:
    """Change how a published version is described. What it runs cannot change."""
    data = _read(file)
    entry = manage(lambda yard: Entries(yard.database).update(data))
    report(entry, f"Updated {_line(entry)}", as_json=as_json)


def _set_status(entry: str, status: str, message: str | None, *, as_json: bool) -> None:
    change = converted({"status": status, "statusMessage": message}, StatusChange)
    changed = manage(lambda yard: Entries(yard.database).set_status(*release(entry), change))
    report(changed, "\n".join(map(_line, changed.servers)), as_json=as_json)
    if changed.disabled and not as_json:
        show(f"Disabled {', '.join(changed.disabled)}.")


@registry.command()
@_entry_argument
@_message_option
@json_option
def deprecate(entry: str, message: str | None, as_json: bool) -> None:
    """Warn against a version, or all of them. What is enabled keeps running."""
    _set_status(entry, "deprecated", message, as_json=as_json)


@registry.command()
@_entry_argument
@_message_option
@json_option
def delete(entry: str, message: str | None, as_json: bool) -> None:
    """Hide a version, or all of them, and disable it."""
    _set_status(entry, "deleted", message, as_json=as_json)


@registry.command()
@_entry_argument
@json_option
def restore(entry: str, as_json: bool) -> None:
    """Make a deprecated or deleted version, or all of them, active again."""
    _set_status(entry, "active", None, as_json=as_json)


@registry.command("sync")
@click.argument("url")
@click.option("--full", is_flag=True, help="Read everything again, not only what has changed.")
@json_option
def sync_(url: str, full: bool, as_json: bool) -> None:
    """Copy another registry's entries. If it is interrupted, the next run goes on from there.

    If that registry needs a token, put it in MCPYARD_SYNC_TOKEN.
    """
    from mcpyard.registry.fetching import Refusal
    from mcpyard.registry.sync import SyncReport, SyncRequest, sync

    request = SyncRequest(url, os.environ.get(_TOKEN_VARIABLE, "").strip() or None, full)

    async def copy(yard: Yard) -> SyncReport:
        with Display("Reading the registry") as display:
            return await sync(
                yard.database,
                request,
                lambda done: display.update(Progress(done.read, None, f"Read {done.read:,}")),
            )

    try:
        done = manage(copy)
    except Refusal as refusal:
        if refusal.status in (401, 403):
            refusal.message += f" For this command, put the token in {_TOKEN_VARIABLE}."
        raise
    for note in done.notes:
        say(f"Skipped {one_line(note)}")
    summary = f"{done.added:,} added, {done.updated:,} updated, {done.skipped:,} skipped."
    if done.disabled:
        summary += f" Deleted there, and so disabled: {', '.join(done.disabled)}."
    report(done, f"Read {done.read:,} from {done.origin}: {summary}", as_json=as_json)
