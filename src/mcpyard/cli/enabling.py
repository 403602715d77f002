"""`mcpyard registry enable`, `disable` and `enabled`."""

import sys

import click

from mcpyard.cli.desk import one_line, report, with_admin_context
from mcpyard.cli.terminal import json_option, printable, say
from mcpyard.config.importing import why_it_cannot_start_here
from mcpyard.registry.enabling import Choice, Plan
from mcpyard.store.additions import read_additions
from mcpyard.wire.errors import MCPError


@click.command()
@click.argument("entry", metavar="NAME[@VERSION]")
@click.option("--key", help="Its name in the hub. The default comes from NAME.")
@click.option("--via", metavar="WAY", help="Which package or remote, if it has several.")
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="VARIABLE=VALUE",
    help="A value may be a reference, as in 'TOKEN=${MY_TOKEN}'. May be repeated.",
)
@click.option("--replace", is_flag=True, help="Replace what is enabled under that key.")
@click.option("--dry-run", is_flag=True, help="Only show what would run.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@json_option
def enable(
    entry: str,
    key: str | None,
    via: str | None,
    settings: tuple[str, ...],
    replace: bool,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Add a server, or a bundle with its servers, to the hub. You first see what would run."""
    name, _, version = entry.partition("@")
    choice = Choice(name, version or "latest", key, via, _values(settings), replace)
    plan = with_admin_context(lambda admin: admin.enabling.plan(choice), only_reads=dry_run)
    if dry_run:
        report(plan, as_json, _describe(plan))
        return
    if plan.missing and sys.stdin.isatty() and not yes:
        _ask_for_missing(plan, choice)
        plan = with_admin_context(lambda admin: admin.enabling.plan(choice))
    say("\n".join(_describe(plan)))
    if plan.missing:
        raise MCPError("Give " + " ".join(f"--set {name}=VALUE" for name in plan.missing) + ".")
    if not (yes or _agrees()):
        raise MCPError("Nothing was enabled. To go ahead without being asked, add --yes.")
    choice.confirm = plan.digest
    plan = with_admin_context(lambda admin: admin.enabling.enable(choice))
    report(plan, as_json, [f'Enabled {plan.name}@{plan.version} as "{plan.key}".'])
    stored = with_admin_context(
        lambda admin: admin.database.read(read_additions), only_reads=True
    ).servers
    for key in [server.key for server in plan.servers if server.key in stored]:
        if (way := stored[key].entry) and (fault := why_it_cannot_start_here(key, way)):
            say(f'"{key}" cannot start yet: {fault}')


def _agrees() -> bool:
    try:
        return click.confirm("Enable it?", err=True)
    except click.Abort:
        return False


def _values(settings: tuple[str, ...]) -> dict[str, str | list[str]]:
    values: dict[str, list[str]] = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not (name and equals):
            raise click.BadParameter("write it as VARIABLE=VALUE.", param_hint="--set")
        values.setdefault(name, []).append(value)
    return dict(values)


def _ask_for_missing(plan: Plan, choice: Choice) -> None:
    for variable in plan.variables:
        if variable.is_missing:
            about = f" ({one_line(variable.description)})" if variable.description else ""
            label = printable(variable.name + about)
            choice.values[variable.name] = click.prompt(
                label, hide_input=variable.is_secret, err=True
            )


def _describe(plan: Plan) -> list[str]:
    lines = []
    for server in plan.servers:
        others = [way for way in server.ways if way != server.via]
        lines.append(f"{server.key}: {server.name}@{server.version}")
        details = [
            f"{'Is already enabled' if server.is_enabled else 'Runs'}: {server.runs}",
            *(f"With {name}={value}" for name, value in server.env.items()),
            *(f"With the header {name}: {value}" for name, value in server.headers.items()),
            *([f"Other ways, for --via: {', '.join(others)}"] if others else []),
            *(f"Caution: {caution}" for caution in server.cautions),
        ]
        lines += ["  " + detail.replace("\n", "\\n") for detail in details]
    for name, bundle in plan.bundles.items():
        lines.append(one_line(f"Bundle {name}: {', '.join([*bundle.include, *bundle.bundles])}"))
    for variable in plan.variables:
        if not variable.is_set:
            need = "Required" if variable.is_missing else "Optional"
            lines.append(one_line(f"{need}: --set {variable.name}=…  {variable.description}"))
    return lines + [one_line(f"Caution: {caution}") for caution in plan.cautions]


@click.command()
@click.argument("key", metavar="KEY_OR_NAME")
@json_option
def disable(key: str, as_json: bool) -> None:
    """Take a server or a published bundle out of the hub. Its entry stays."""
    removed = with_admin_context(lambda admin: admin.enabling.disable(key))
    report({"removed": removed}, as_json, [f'"{key}" has left the hub.' for key in removed])


@click.command()
@json_option
def enabled(as_json: bool) -> None:
    """List the enabled servers, with their state in the running hub."""
    found = with_admin_context(lambda admin: admin.enabling.enabled(admin.health), only_reads=True)
    lines = []
    for server in found:
        lines += [f"{server.key}: {server.name}@{server.version}", f"  Runs: {server.runs}"]
        lines += [f"  State{str(status).removeprefix(server.key)}" for status in server.health]
    report(found, as_json, lines)
    if not found:
        say("Nothing is enabled from the registry.")
