"""`mcpyard import`."""

import json
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import click
import msgspec

from mcpyard.cli.terminal import json_option, say, show, show_json
from mcpyard.config.clients import CLIENTS, ClientApp
from mcpyard.config.editing import editing
from mcpyard.config.home import Home
from mcpyard.config.importing import FileReport, Importer, ImportOutcome, users_files
from mcpyard.wire.errors import ConfigError


@click.command("import")
@click.argument("file", required=False, type=click.Path(path_type=Path))
@click.option(
    "--from",
    "client_name",
    type=click.Choice(list(CLIENTS), case_sensitive=False),
    metavar="CLIENT",
    help=f"Read only this client's files, or read FILE as its: {', '.join(CLIENTS)}.",
)
@click.option("--dry-run", is_flag=True, help="Write nothing. With --json, print the result.")
@json_option
def import_(file: Path | None, client_name: str | None, dry_run: bool, as_json: bool) -> None:
    """Copy the servers of your MCP clients into your configuration.

    Without FILE, it reads the user's files of every client that it knows. A project's file is read
    only when you name it. The clients' files are not changed.
    """
    home, client = Home.find(), CLIENTS.get(client_name or "")
    with nullcontext() if dry_run else editing(home):
        work = Importer(home)
        if file:
            work.take(file, client)
        else:
            _take_users_files(work, client)
        backup = None if dry_run else work.save()
    failures = [report.error for report in work.reports if report.error]
    if as_json and not dry_run:
        files = msgspec.to_builtins(work.reports)
        show_json({"file": str(work.own.path), "backup": backup and str(backup), "read": files})
    else:
        write = say if as_json else show
        for report in work.reports:
            _describe(report, write)
        _conclude(work, backup, write, dry_run=dry_run)
        if as_json:
            show_json(json.loads(json.dumps(work.own.document.data, default=float)))
    if failures:
        raise ConfigError("\n".join(["Some files were left out.", *failures]))


def _take_users_files(work: Importer, only: ClientApp | None) -> None:
    for path, client in users_files():
        try:
            if only in (None, client):
                work.take(path, client)
        except ConfigError as error:
            work.reports.append(FileReport(str(path), client.name, error=error.message))


def _describe(report: FileReport, write: Callable[[str], None]) -> None:
    if report.error:
        return
    write(f"{CLIENTS[report.client].title}: {report.file}" if report.client else report.file)
    if not report.servers:
        write("  no servers")
    for outcome in report.servers:
        write(f"  {outcome.name}: {_verdict(outcome)}")
        for note in outcome.notes:
            write(f"    {note}")


def _verdict(outcome: ImportOutcome) -> str:
    is_renamed = outcome.key != outcome.name
    match outcome.status:
        case "added" if is_renamed:
            return f'added as "{outcome.key}", since another server has its name'
        case "added":
            return "added"
        case "merged":
            return f'the same as "{outcome.key}", and merged with it'
        case "present":
            return "already there" + f', as "{outcome.key}"' * is_renamed
        case "skipped":
            return f"skipped. {outcome.reason}"


def _conclude(
    work: Importer, backup: Path | None, write: Callable[[str], None], *, dry_run: bool
) -> None:
    if not work.reports:
        write("Found no client's file. To import another, name it: mcpyard import FILE")
        return
    added = sum(o.status == "added" for report in work.reports for o in report.servers)
    count = f"{added} server{'s' * (added != 1)}"
    if not added:
        write(f"\nNothing to add to {work.own.path}.")
    elif dry_run:
        write(f"\nWould add {count} to {work.own.path}. Nothing was written.")
    else:
        write(f"\nAdded {count} to {work.own.path}, which only you can read.")
        if backup:
            write(f"The file as it was: {backup}")
        write("A server that you switched off in an editor's window, not its file, is on here.")
        write("Next: `mcpyard doctor` tries them, and `mcpyard install CLIENT` connects a client.")
