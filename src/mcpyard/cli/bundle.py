"""`mcpyard bundle`."""

from pathlib import Path
from typing import Any

import click

from mcpyard.auth.owner import owner_token
from mcpyard.cli import enabling
from mcpyard.cli.managing import Yard, config_option, manage, one_line, plain, release, report
from mcpyard.cli.terminal import json_option
from mcpyard.config.model import BundleEntry
from mcpyard.hub.hub import Hub
from mcpyard.hub.reloading import merged
from mcpyard.registry.bundles import Bundle, Bundles, Publication
from mcpyard.registry.errors import converted
from mcpyard.store.additions import read_additions

_HEADINGS = {
    "tools": "Tools",
    "prompts": "Prompts",
    "resources": "Resources",
    "resourceTemplates": "Resource templates",
}


@click.group(commands=[enabling.enable])
def bundle() -> None:
    """Define, publish and enable named sets of tools, prompts and resources."""


def _bundles(yard: Yard) -> Bundles:
    return Bundles(yard.database, yard.file())


def _line(found: Bundle) -> str:
    traits = [found.entry or found.source] + ["search"] * found.definition.search
    return one_line(f"{found.name} ({', '.join(traits)}) {found.definition.description or ''}")


@bundle.command("list")
@config_option
@json_option
def list_(config: Path | None, as_json: bool) -> None:
    """List the bundles, and where each is defined."""
    found = manage(lambda yard: _bundles(yard).all(), config)
    text = "\n".join(map(_line, found)) or "There are no bundles. `mcpyard bundle set` makes one."
    report({"bundles": found}, text, as_json=as_json)


@bundle.command("show")
@click.argument("name")
@config_option
@json_option
def show_bundle(name: str, config: Path | None, as_json: bool) -> None:
    """Show a bundle's patterns, and what they match now."""

    async def read(yard: Yard) -> tuple[Bundle, dict[str, list[str]]]:
        found = await _bundles(yard).get(name)
        if yard.hub and not config:
            from mcpyard.registry.fetching import Fetcher

            async with Fetcher(yard.hub["url"].removesuffix("/mcp"), owner_token(yard.home)) as api:
                return found, await api.get(f"/api/bundles/{name}/contents")
        settings = merged(yard.file(), await yard.database.run(read_additions))
        async with Hub(settings, yard.home) as hub:
            return found, await hub.bundle_contents(name)

    found, contents = manage(read, config)
    lines = [_line(found)]
    for key in ("include", "bundles", "exclude", "pinned"):
        if patterns := getattr(found.definition, key):
            lines.append(f"  {key}: {one_line(', '.join(patterns))}")
    for key, heading in _HEADINGS.items():
        if contents[key] or key == "tools":
            lines += [
                f"{heading}: {len(contents[key])}",
                *(f"  {one_line(n)}" for n in contents[key]),
            ]
    report({**plain(found), "contents": contents}, "\n".join(lines), as_json=as_json)


@bundle.command("set")
@click.argument("name")
@click.argument("include", nargs=-1, metavar="[PATTERN]...")
@click.option("--exclude", multiple=True, metavar="PATTERN", help="What it never has.")
@click.option("--with", "bundles", multiple=True, metavar="BUNDLE", help="Include this bundle.")
@click.option("--search", is_flag=True, help="List find_tools and call_tool in place of its tools.")
@click.option("--pin", "pinned", multiple=True, metavar="PATTERN", help="List beside find_tools.")
@click.option("--description", help="What it is for.")
@config_option
@json_option
def set_(name: str, config: Path | None, as_json: bool, **fields: Any) -> None:
    """Define a bundle in the database, or replace its definition.

    Write each pattern in quotes, as in 'files__*'.
    """
    if not (fields["include"] or fields["bundles"]):
        raise click.UsageError("Give a pattern, such as 'files__*', or --with another bundle.")
    if stray := next((p for p in fields["include"] if "*" not in p and "__" not in p), None):
        raise click.UsageError(
            f"{stray!r} can match nothing. Write SERVER__NAME or SERVER__*, in quotes."
        )
    definition = converted(fields, BundleEntry)
    stored = manage(lambda yard: _bundles(yard).put(name, definition), config)
    text = f"Clients get it at /mcp/{name}, or with `mcpyard connect --bundle {name}`."
    report(stored, f'The bundle "{name}" is stored. {text}', as_json=as_json)


@bundle.command()
@click.argument("name")
@config_option
@json_option
def remove(name: str, config: Path | None, as_json: bool) -> None:
    """Remove a bundle from the database. A published one takes along the servers it brought."""
    removed = manage(lambda yard: _bundles(yard).remove(name), config)
    report({"removed": removed}, f"Removed {', '.join(removed)}.", as_json=as_json)


@bundle.command()
@click.argument("name", metavar="BUNDLE")
@click.argument("entry", metavar="NAME@VERSION")
@click.option(
    "--server",
    "servers",
    multiple=True,
    metavar="KEY=NAME[@VERSION]",
    help="The entry for a server that is not enabled from the registry.",
)
@click.option("--description", help="The default is the bundle's own.")
@config_option
@json_option
def publish(
    name: str,
    entry: str,
    servers: tuple[str, ...],
    description: str | None,
    config: Path | None,
    as_json: bool,
) -> None:
    """Publish a bundle to the registry. It names its servers' entries, but not your values."""
    entry_name, version = release(entry)
    if not version:
        raise click.UsageError("Give the entry a version, as in com.example/office@1.0.0.")
    if not all("=" in server for server in servers):
        raise click.BadParameter("write it as KEY=NAME.", param_hint="--server")
    members = dict(server.split("=", 1) for server in servers)
    publication = Publication(entry_name, version, description, members)
    published = manage(lambda yard: _bundles(yard).publish(name, publication), config)
    text = f"Published {entry}. `mcpyard bundle enable {entry_name}` adds it to a hub."
    report(published, text, as_json=as_json)
