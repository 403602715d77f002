"""`mcpyard doctor`: trying each server, and saying what is wrong."""

import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from shlex import quote

import click
import msgspec

from mcpyard.app.doctor import Diagnosis, examine
from mcpyard.app.hub import Hub
from mcpyard.app.reload import ConfigSource
from mcpyard.cli.running import command, served_file
from mcpyard.cli.terminal import (
    ProgressDisplay,
    json_option,
    limit_hub_log,
    log_to_stderr,
    say,
    show,
    show_json,
    verbose_option,
)
from mcpyard.config.home import Home
from mcpyard.transport.system import run_main
from mcpyard.wire.types import Progress


@click.command()
@click.argument("config", required=False, type=click.Path(path_type=Path))
@json_option
@verbose_option
def doctor(config: Path | None, as_json: bool, verbose: bool) -> None:
    """Try each server, and explain what is wrong.

    It also lists what the hub changes. The exit code is 1 if a server fails.
    """
    log_to_stderr(verbose=verbose)
    home = Home.find()
    limit_hub_log()
    hub = Hub(ConfigSource(config, home))
    settings = hub.config
    served = None if config else served_file(run_main(command(home, "status")))
    if served and served != settings.path:
        say(f"The running hub serves another file. For that: mcpyard doctor {quote(str(served))}")
    elif settings.path is None:
        say("You have no configuration yet. `mcpyard import` makes one from your editors'.")
    done: list[str] = []
    with ProgressDisplay("Starting the servers") as display:

        def on_done(key: str) -> None:
            done.append(key)
            display.update(Progress(len(done), len(settings.enabled), f"Tried {key}"))

        findings, warnings = run_main(_examine(hub, on_done))
    failed = sum(finding.status.error is not None for finding in findings)
    tokens = sum(finding.tokens for finding in findings)
    if as_json:
        servers = [_as_json(finding) for finding in findings]
        show_json({"servers": servers, "tokens": tokens, "warnings": warnings})
    else:
        for paragraph in [*warnings, *map(_as_text, findings)]:
            show(paragraph + "\n")
        working = f"{len(settings.enabled) - failed} of {len(settings.enabled)} servers work."
        show(f"{working} Their tools cost about {tokens:,} tokens.")
    sys.exit(int(failed > 0))


async def _examine(hub: Hub, on_done: Callable[[str], None]) -> tuple[list[Diagnosis], list[str]]:
    async with hub:
        findings = await examine(hub.dispatcher, on_done)
        faults = [agent.error for agent in await hub.agents.described() if agent.error]
    return findings, list(dict.fromkeys([*hub.config.warnings, *faults]))


def _as_json(finding: Diagnosis) -> dict[str, object]:
    fields = msgspec.to_builtins(finding)
    return {**fields.pop("status"), **fields}


def _as_text(finding: Diagnosis) -> str:
    lines = [f"Remedy: {finding.remedy}"] if finding.remedy else []
    if finding.status.state == "ready":
        lines.append(f"Its tool definitions cost about {finding.tokens:,} tokens.")
    lines += [str(note).removeprefix(f"{note.server}: ") for note in finding.notes]
    return "\n".join([str(finding.status), *(textwrap.indent(line, "  ") for line in lines)])
