"""`mcpyard replay`."""

import re
import sys
from collections import Counter
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import click
from msgspec import UNSET

from mcpyard.cli.reaching import ServerOptions, server_options
from mcpyard.cli.terminal import log_to_stderr, printable, show, show_json
from mcpyard.config.home import Home
from mcpyard.config.running import running_hub
from mcpyard.monitor.replay.checking import Finding, ReplayChecker
from mcpyard.monitor.replay.differences import Comparer, Difference
from mcpyard.monitor.replay.stand_in import ReplayServer
from mcpyard.monitor.replay.trace_file import TracedServer, read_trace
from mcpyard.server.serving import HttpServing, run
from mcpyard.transport import loop
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import encode, plain

F = TypeVar("F", bound=Callable[..., Any])

_SHOWN_DIFFERENCES = 20
_SHOWN_CHARACTERS = 160


class _CannotCompare(click.ClickException):
    exit_code = 2  # As with `diff`, 1 says that there are differences.


def _expressions(
    _: click.Context, __: click.Parameter, texts: tuple[str, ...]
) -> list[re.Pattern[str]]:
    try:
        return [re.compile(text) for text in texts]
    except re.error as error:
        raise click.BadParameter(f"{error.pattern!r} is no regular expression: {error}.") from None


def _trace_options(command: F) -> F:
    command = click.option(
        "--ignore-text",
        "ignored_texts",
        multiple=True,
        metavar="REGEX",
        callback=_expressions,
        help="A part of a text that varies. May be repeated.",
    )(command)
    command = click.option(
        "--ignore",
        "ignored",
        multiple=True,
        metavar="PATH",
        help="A field that varies: the end of its path, in which * is anything. May be repeated.",
    )(command)
    return click.argument("file", type=click.Path(path_type=Path))(command)


@click.group()
def replay() -> None:
    """Serve a saved trace as a stand-in, or check a server against it."""


@replay.command()
@click.option("--port", type=click.IntRange(0, 65535), help="Serve HTTP on this port of 127.0.0.1.")
@_trace_options
def serve(
    file: Path, port: int | None, ignored: tuple[str, ...], ignored_texts: list[re.Pattern[str]]
) -> None:
    """Stand in for the traced server, on stdio unless given a port."""
    log_to_stderr()
    stand_in = ReplayServer(read_trace(file), Comparer(ignored, ignored_texts))
    http = None if port is None else HttpServing("127.0.0.1", port, (), None, None, None)
    run(printable(file.name), stand_in.serving, http)


@replay.command()
@_trace_options
@click.option(
    "--allow",
    "allowed",
    multiple=True,
    metavar="TOOL",
    help="Repeat calls of this tool though it is not read-only; '*' for all. May be repeated.",
)
@server_options
def check(
    file: Path,
    ignored: tuple[str, ...],
    ignored_texts: list[re.Pattern[str]],
    allowed: tuple[str, ...],
    **options: Any,
) -> None:
    """Repeat a trace's calls on a live server, and show what differs.

    It exits with 0 if nothing does, 1 if something does, and 2 if it could not compare.
    """
    server = ServerOptions(**options)
    log_to_stderr(verbose=server.verbose)
    try:
        trace = read_trace(file)
        server.server = server.server or _origin_of(trace.server)
        findings = loop.run(
            _check(ReplayChecker(trace, Comparer(ignored, ignored_texts), allowed), server)
        )
    except MCPError as error:
        raise _CannotCompare(printable(error.message)) from None
    counts = Counter(finding.verdict for finding in findings)
    totals = {verdict: counts[verdict] for verdict in ("same", "different", "skipped")}
    if server.as_json:
        show_json({**totals, "findings": plain(findings)})
    else:
        show(", ".join(f"{count} {verdict}" for verdict, count in totals.items()))
    if counts["different"]:
        sys.exit(1)
    if trace.calls and counts["skipped"] == len(trace.calls):
        raise _CannotCompare("Every call was skipped, so only the lists were compared.")


def _origin_of(traced: TracedServer) -> str | None:
    """Where a trace is checked unless the user says. None is the running hub."""
    if traced.server:
        raise MCPError(
            f"This is a trace of {traced.server} alone. Give its command or URL with --server."
        )
    if traced.bundle and (hub := running_hub(Home.find())):
        return f"{hub.origin}/mcp/{quote(traced.bundle, safe='')}"
    return None


async def _check(checker: ReplayChecker, server: ServerOptions) -> list[Finding]:
    findings = []
    async with server.client(on_elicit=checker.on_elicit, on_sample=checker.on_sample) as client:
        async for finding in checker.run(client):
            findings.append(finding)
            if not server.as_json:
                _show(finding)
    return findings


def _show(finding: Finding) -> None:
    is_named = finding.method.rpartition("/")[2] not in ("list", "complete")
    subject = f"{finding.method} {finding.name}" if is_named else finding.method
    lines = [f"{finding.verdict:9} {subject}{f': {finding.reason}.' if finding.reason else ''}"]
    for difference in finding.differences[:_SHOWN_DIFFERENCES]:
        recorded, live = _excerpts(difference)
        lines += [f"  {difference.path}", f"    - {recorded}", f"    + {live}"]
    if (more := len(finding.differences) - _SHOWN_DIFFERENCES) > 0:
        lines.append(f"  and {more} more, which --json shows")
    for line in lines:
        show(line.replace("\n", "\\n"))


def _excerpts(difference: Difference) -> list[str]:
    """Long values are shown from where they part."""
    sides = difference.recorded, difference.live
    texts = ["(absent)" if side is UNSET else encode(side).decode() for side in sides]
    common = sum(1 for _ in takewhile(bool, map(str.__eq__, *texts)))
    start = common - _SHOWN_CHARACTERS // 4 if common > _SHOWN_CHARACTERS // 2 else 0
    end = start + _SHOWN_CHARACTERS
    return ["…" * bool(start) + text[start:end] + "…" * (len(text) > end) for text in texts]
