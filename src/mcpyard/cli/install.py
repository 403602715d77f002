"""`mcpyard install`."""

import os
from pathlib import Path

import click
import msgspec

from mcpyard.cli.terminal import json_option, say, show, show_json
from mcpyard.config.clients import CLIENTS, ClientApp
from mcpyard.config.editing import editing
from mcpyard.config.home import Home
from mcpyard.config.installing import NAME, Installation, InstallReport, hub_entry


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
