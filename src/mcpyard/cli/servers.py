"""`mcpyard add`, `remove` and `schema`: the user's own configuration."""

import os
import shlex
from pathlib import Path
from typing import Any

import click

from mcpyard.cli.arguments import header_option, refuse_a_bare_address
from mcpyard.cli.terminal import json_option, say, show, show_json
from mcpyard.config.checking import checked_entry
from mcpyard.config.editing import editing
from mcpyard.config.home import Home
from mcpyard.config.importing import why_it_cannot_start_here
from mcpyard.config.likeness import Imported
from mcpyard.config.model import ServerEntry
from mcpyard.config.own_file import UserConfig
from mcpyard.config.schema import SCHEMA_FILE
from mcpyard.config.sources import leads_back
from mcpyard.core.masking import Masker
from mcpyard.wire.errors import ConfigError

_DASHES = "Put -- before the server's command, as in: mcpyard add NAME -- npx -y PACKAGE"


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
