"""`mcpyard import`, `install`, `add`, `remove` and `schema`: editing configuration files."""

import json
import os
import shlex
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click
import msgspec

from mcpyard.cli.options import header_option, refuse_a_bare_address
from mcpyard.cli.terminal import json_option, say, show, show_json
from mcpyard.config.clients import CLIENTS, ClientApp
from mcpyard.config.edit import UserConfig, editing
from mcpyard.config.home import Home
from mcpyard.config.load import leads_back
from mcpyard.config.model import ServerEntry, checked_entry
from mcpyard.config.schema import SCHEMA_FILE
from mcpyard.core.masking import Masker
from mcpyard.editors.importer import (
    FileReport,
    Imported,
    Importer,
    ImportOutcome,
    users_files,
    why_it_cannot_start_here,
)
from mcpyard.editors.install import NAME, Installation, InstallReport, hub_entry
from mcpyard.wire.errors import ConfigError

_DASHES = "Put -- before the server's command, as in: mcpyard add NAME -- npx -y PACKAGE"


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


@click.command(epilog=f"CLIENT is one of {', '.join(CLIENTS)}.")
@click.argument(
    "client_name", metavar="CLIENT", type=click.Choice(list(CLIENTS), case_sensitive=False)
)
@click.option(
    "--replace", is_flag=True, help="Remove the client's entries that the hub now serves."
)
@click.option("--undo", is_flag=True, help="Take the hub out, and put back what --replace removed.")
@click.option(
    "--file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The client's file, if it is not the usual one.",
)
@json_option
def install(client_name: str, replace: bool, undo: bool, file: Path | None, as_json: bool) -> None:
    """Connect a client to your hub, by an entry in its configuration."""
    if replace and undo:
        raise click.UsageError("--replace and --undo do not go together.")
    home, client = Home.find(), CLIENTS[client_name]
    path = Path(os.path.abspath(file)) if file else client.install_file()
    if path is None:
        if replace or undo:
            raise click.UsageError(f"{client.title} has no file to edit. Do this in its settings.")
        say(f"{client.title} has no file to edit. Paste this into its MCP settings:")
        show_json({client.section: {NAME: hub_entry(client, home)}})
        return
    with editing(home):
        installation = Installation(home, client, path)
        report = installation.undo() if undo else installation.install(replace=replace)
    if as_json:
        show_json(msgspec.to_builtins(report))
    elif undo:
        _describe_undo(report)
    else:
        _describe_install(report, client, replace=replace)
    for note in report.notes:
        say(note)


def _describe_install(report: InstallReport, client: ClientApp, *, replace: bool) -> None:
    if report.changed:
        show(f"{report.file} now has the hub. Restart {client.title} to use it.")
    else:
        show(f"{report.file} already has the hub.")
    if report.backup:
        show(f"The file as it was: {report.backup}")
    if report.removed:
        show(f"Removed, as the hub has them: {', '.join(report.removed)}. --undo restores them.")
    for name, reason in report.kept.items():
        show(f'Kept "{name}". {reason}')
    if report.duplicates:
        names = ", ".join(report.duplicates)
        show(f"{client.title} will list the tools of these servers twice: {names}.")
        if not replace:
            show("Once `mcpyard doctor` finds them working, run this again with --replace.")
    if report.not_in_hub:
        names = ", ".join(report.not_in_hub)
        show(f"Not in the hub, and left as they are: {names}. `mcpyard import` copies them.")
    if report.removed or report.duplicates:
        show(
            f'Through the hub, tools are named SERVER__TOOL under "{NAME}". Rules in '
            f"{client.title} that allow or deny a tool by its old name do not apply to them."
        )


def _describe_undo(report: InstallReport) -> None:
    show(f"{report.file} {'no longer has' if report.changed else 'does not have'} the hub.")
    if report.restored:
        show(f"Restored: {', '.join(report.restored)}.")
    if report.backup:
        show(f"The file as it was: {report.backup}")


class _Add(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        has_dashes = "--" in args
        try:
            rest = super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            raise click.UsageError(f"{error.format_message()} {_DASHES}", ctx) from None
        # In `docker run -e KEY=1 image`, the option could be docker's or ours.
        has_options = any(ctx.params.get(name) for name in ("env", "headers", "cwd", "kind"))
        if has_options and not has_dashes and len(ctx.params.get("target") or ()) > 1:
            raise click.UsageError(_DASHES, ctx)
        return rest


@click.command(cls=_Add)
@click.argument("name")
@click.argument("target", nargs=-1, required=True, metavar="URL | -- COMMAND [ARGS]...")
@click.option("-e", "--env", multiple=True, metavar="NAME=VALUE", help="For a command.")
@click.option("--cwd", metavar="FOLDER", help="For a command. The default is the open project.")
@header_option
@click.option("--type", "kind", type=click.Choice(["http", "sse"]), help="For a URL: no detection.")
@click.option("--replace", is_flag=True, help="Replace a server of that name.")
@json_option
def add(
    name: str,
    target: tuple[str, ...],
    env: tuple[str, ...],
    cwd: str | None,
    headers: tuple[str, ...],
    kind: str | None,
    replace: bool,
    as_json: bool,
) -> None:
    """Add a server to your configuration.

    Write a secret as '${NAME}', in single quotes, to keep it out of the file.
    """
    home = Home.find()
    if not name.strip() or not name.isprintable() or "://" in name:
        raise click.UsageError("The first argument is a name for the server, such as github.")
    refuse_a_bare_address(target[0])
    if "://" in target[0] and " " not in target[0]:
        if target[1:] or env or cwd:
            raise click.UsageError("A URL takes no arguments, --env or --cwd.")
        fields = {"url": target[0], "type": kind, "headers": _pairs(headers, ":", "--header")}
    elif headers or kind:
        raise click.UsageError("--header and --type are for a URL, which begins with https://.")
    else:
        fields = {**_command(target, cwd), "env": _pairs(env, "=", "--env")}
    try:
        entry = checked_entry(fields)
    except ConfigError as error:
        raise ConfigError(f'Server "{name}"{error.message}') from None
    if leads_back(entry, home.config_file):
        raise ConfigError("That is mcpyard itself, which cannot be one of its own servers.")
    with editing(home):
        own, imported = UserConfig(home), Imported(home)
        present = own.servers().get(name)
        if present and present.entry != entry and not replace:
            raise ConfigError(f'{own.path} already has a server "{name}". --replace replaces it.')
        own.put(name, entry)
        own.check()
        backup = own.save(private=_may_hold_secrets(entry))
        if not present:
            imported.forget(name)
            imported.save()
    _report(f'"{name}" is in {own.path}.', own, [name], backup, as_json=as_json)
    if fault := why_it_cannot_start_here(name, entry):
        say(f"It cannot start yet: {fault}")


def _pairs(words: tuple[str, ...], separator: str, option: str) -> dict[str, str]:
    pairs = {}
    for word in words:
        name, found, value = word.partition(separator)
        if not (found and name.strip()):
            raise click.BadParameter(f"write it as NAME{separator}VALUE.", param_hint=option)
        pairs[name.strip()] = value.strip() if separator == ":" else value
    return pairs


def _command(words: tuple[str, ...], cwd: str | None) -> dict[str, Any]:
    """What was typed must mean the same when the hub runs it from somewhere else."""
    command, *arguments = words
    if not arguments and " " in command and not os.path.exists(command):
        try:
            command, *arguments = shlex.split(command, posix=os.name == "posix") or [""]
        except ValueError as error:
            raise click.UsageError(f"{error} in the command. {_DASHES}") from None
    if not cwd and os.path.dirname(command):
        command = _absolute(command)
    if not cwd and any(_is_relative_path(argument) for argument in arguments):
        cwd = "."
        say(f"It will run in {os.getcwd()}, since its arguments name something there.")
    return {"command": command, "args": arguments, "cwd": cwd and _absolute(cwd)}


def _absolute(path: str) -> str:
    return path if path.startswith(("~", "${")) else os.path.abspath(path)


def _is_relative_path(word: str) -> bool:
    is_here = os.path.isfile(word) or (os.sep in word and os.path.exists(word))
    return is_here and not os.path.isabs(word)


def _may_hold_secrets(entry: ServerEntry) -> bool:
    masker = Masker()
    masker.learn_arguments(entry.args)
    text = " ".join(entry.args)
    return bool(entry.env or entry.headers or entry.url or masker.text(text) != text)


@click.command()
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@json_option
def remove(names: tuple[str, ...], as_json: bool) -> None:
    """Remove servers from your configuration."""
    home, chosen = Home.find(), list(dict.fromkeys(names))
    with editing(home):
        own = UserConfig(home)
        for name in chosen:
            own.remove(name)
        backup = own.save(private=False)
    _report(f"Removed {', '.join(chosen)} from {own.path}.", own, chosen, backup, as_json=as_json)


def _report(
    summary: str, own: UserConfig, names: list[str], backup: Path | None, *, as_json: bool
) -> None:
    if as_json:
        show_json({"file": str(own.path), "backup": backup and str(backup), "servers": names})
    else:
        show(summary + f"\nThe file as it was: {backup}" * bool(backup))


@click.command()
@click.option("--json", is_flag=True, expose_value=False, help="It is JSON in any case.")
def schema() -> None:
    """Print the configuration's JSON Schema, for an editor."""
    click.echo(SCHEMA_FILE.read_text(encoding="utf-8"), nl=False)
