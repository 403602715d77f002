"""`mcpyard search`."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from mcpyard.app.hub import Hub
from mcpyard.app.reloading import ConfigSource
from mcpyard.cli.progress import ProgressDisplay
from mcpyard.cli.terminal import (
    gist,
    json_option,
    limit_hub_log,
    log_to_stderr,
    say,
    show,
    show_json,
    verbose_option,
)
from mcpyard.cli.visiting import command, served_file
from mcpyard.config.home import Home
from mcpyard.search.engine import SearchEngine
from mcpyard.transport import loop
from mcpyard.wire.fields import present
from mcpyard.wire.methods import TOOLS


@click.command()
@click.argument("query", nargs=-1, required=True)
@click.option(
    "-n",
    "--limit",
    default=5,
    show_default=True,
    type=click.IntRange(1, 1000),
    help="The most tools to show.",
)
@click.option("--bundle", metavar="NAME", help="Search only this bundle's tools.")
@click.option(
    "--config",
    type=click.Path(path_type=Path),
    help="Default: the running hub's, or else your own.",
)
@json_option
@verbose_option
def search(
    query: tuple[str, ...],
    limit: int,
    bundle: str | None,
    config: Path | None,
    as_json: bool,
    verbose: bool,
) -> None:
    """Find tools by what they do.

    The first search downloads a small model. No hub needs to be running.
    """
    text = " ".join(query).strip()
    if not text:
        raise click.UsageError("Say what the tool should do, as in: mcpyard search read a file")
    log_to_stderr(verbose=verbose)
    home = Home.find()
    file = config or served_file(loop.run(command(home, "status")))
    limit_hub_log()
    hub = Hub(ConfigSource(file, home, hosts_registry=config is None))
    for warning in hub.config.warnings:
        say(warning)
    with ProgressDisplay("Searching") as display:
        answer = loop.run(_search(hub, bundle, text, limit, display))
    if "notice" in answer:
        say(answer["notice"])
    if as_json:
        show_json(answer)
        return
    for tool in answer["tools"]:
        show(tool["name"])
        if about := gist(tool.get("description"), 2):
            show(about)
    if not answer["tools"]:
        say("No tool matches.")


async def _search(
    hub: Hub, bundle: str | None, query: str, limit: int, display: ProgressDisplay
) -> dict[str, Any]:
    async with hub:
        tools = (await hub.dispatcher.view(bundle)).offers[TOOLS].searchable
    on_progress = display.update if sys.stderr.isatty() else None
    engine = SearchEngine(hub.config.settings.search, hub.home, on_progress)
    try:
        await engine.settle(tools)
        found = await engine.find(tools, query, limit)
    finally:
        await engine.close()
    definitions = {tool.name: tool.definition for tool in tools}
    listed = [json.loads(definitions[name]) for name in found.names]
    return present(tools=listed, mode=found.mode, notice=found.notice)
