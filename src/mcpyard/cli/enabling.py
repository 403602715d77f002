"""`mcpyard registry enable`, `disable` and `enabled`."""

import os
import shlex
import sys
from pathlib import Path

import click
import msgspec

from mcpyard.cli.managing import Yard, config_option, manage, one_line, release, report
from mcpyard.cli.terminal import json_option, printable, say
from mcpyard.config.model import default_config
from mcpyard.hub.status import ServerStatus
from mcpyard.registry.enabling import Choice, Enabled, Enabling, Plan
from mcpyard.registry.inputs import Variable
from mcpyard.wire.errors import MCPError


@click.command()
@click.argument("entry", metavar="NAME[@VERSION]")
@click.option("--as", "key", metavar="KEY", help="Its name in the hub. Default: the end of NAME.")
@click.option("--via", metavar="WAY", help="npm, pypi, oci or remote, where it has several.")
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="VARIABLE=VALUE",
    help="May be repeated. In a bundle, write KEY.VARIABLE.",
)
@click.option("--replace", is_flag=True, help="Replace what is enabled under that key.")
@click.option("--dry-run", is_flag=True, help="Only show what it would run.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@config_option
@json_option
def enable(
    entry: str,
    key: str | None,
    via: str | None,
    settings: tuple[str, ...],
    replace: bool,
    dry_run: bool,
    yes: bool,
    config: Path | None,
    as_json: bool,
) -> None:
    """Add a published server, or a bundle with its servers, to the hub.

    It shows what will run, and asks. Write a secret as '${NAME}' or '${file:PATH}', in single
    quotes, to keep it out of the database.
    """
    name, version = release(entry)
    choice = Choice(name, version or "latest", key, via, _values(settings), replace)

    def planned() -> Plan:
        return manage(lambda yard: Enabling(yard.database, yard.file()).plan(choice), config)

    plan = planned()
    if dry_run:
        report(plan, _describe(plan), as_json=as_json)
        return
    can_ask = sys.stdin.isatty() and not yes
    if plan.missing and can_ask:
        choice.values |= {v.name: _ask(v) for v in plan.variables if v.is_missing}
        plan = planned()
    say(_describe(plan))
    if plan.missing:
        options = " ".join(f"--set {shlex.quote(name)}=VALUE" for name in plan.missing)
        raise MCPError(f"Nothing is enabled. Add: {options}")
    if not (yes or (can_ask and click.confirm("Enable it?", err=True))):
        raise MCPError("Nothing is enabled." + " To confirm, add --yes." * (not can_ask))
    choice.confirm = plan.digest
    plan = manage(lambda yard: Enabling(yard.database, yard.file()).enable(choice), config)
    where = f"at /mcp/{plan.key}" if plan.bundles else f"with tools named {plan.key}__*"
    report(plan, f"{plan.name}@{plan.version} is enabled, {where}.", as_json=as_json)


def _values(settings: tuple[str, ...]) -> dict[str, str | list[str]]:
    values: dict[str, list[str]] = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not (name and equals):
            raise click.BadParameter("write it as VARIABLE=VALUE.", param_hint="--set")
        values.setdefault(name.strip(), []).append(value)
    return dict(values)


def _ask(variable: Variable) -> str:
    prompt = printable(_about(variable))
    answer: str = click.prompt(prompt, hide_input=variable.is_secret, err=True)
    return os.path.expanduser(answer) if variable.format == "filepath" else answer


def _about(variable: Variable) -> str:
    traits = ["required" if variable.is_missing else "optional"] + ["secret"] * variable.is_secret
    traits += [" or ".join(variable.choices)] if variable.choices else []
    return one_line(f"{variable.name} ({', '.join(traits)}) {variable.description[:300]}")


def _describe(plan: Plan) -> str:
    lines = []
    for server in plan.servers:
        already = ", already enabled" * server.is_enabled
        verb = "Connects to" if server.via.startswith("remote") else "Runs"
        lines += [
            f"{server.key}: {server.name}@{server.version}{already}",
            f"  {verb}: {server.runs}",
            *(f"  Environment: {name}={value}" for name, value in server.env.items()),
            *(f"  Header: {name}: {value}" for name, value in server.headers.items()),
            *(f"  Caution: {caution}" for caution in server.cautions),
        ]
        if others := [way for way in server.ways if way != server.via and not plan.bundles]:
            lines.append(f"  Other ways, for --via: {one_line(', '.join(others))}")
    for name, bundle in plan.bundles.items():
        lines.append(f"Bundle {name}: {one_line(', '.join([*bundle.include, *bundle.bundles]))}")
    lines += [f"Variable: {_about(variable)}" for variable in plan.variables if not variable.is_set]
    return "\n".join([*lines, *(f"Caution: {caution}" for caution in plan.cautions)])


@click.command()
@click.argument("key", metavar="KEY|NAME")
@json_option
def disable(key: str, as_json: bool) -> None:
    """Take a server or a published bundle out of the hub, and forget its values."""
    removed = manage(lambda yard: Enabling(yard.database, default_config()).disable(key))
    report({"removed": removed}, f"Disabled {', '.join(removed)}.", as_json=as_json)


@click.command()
@json_option
def enabled(as_json: bool) -> None:
    """List the servers that are enabled, with their health in the running hub."""

    async def read(yard: Yard) -> list[Enabled]:
        health = msgspec.convert(yard.hub["servers"] if yard.hub else [], list[ServerStatus])
        return await Enabling(yard.database, yard.file()).enabled(health)

    servers, lines = manage(read), []
    for server in servers:
        lines += [f"{server.key}: {server.name}@{server.version}", f"  {server.runs}"]
        for status in server.health:
            latency = "" if status.latency_ms is None else f", {status.latency_ms:g} ms"
            lines.append(f"  {str(status).removeprefix(f'{server.key}: ')}{latency}")
    report({"servers": servers}, "\n".join(lines) or "No server is enabled.", as_json=as_json)
