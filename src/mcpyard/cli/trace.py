"""`mcpyard trace`."""

import http.client
import json
import os
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

import click
import msgspec

from mcpyard.auth.owner import owner_token
from mcpyard.cli.terminal import printable, say, show, show_json_line
from mcpyard.config.home import Home
from mcpyard.config.running import running_hub
from mcpyard.core.exchange import FAULTS
from mcpyard.monitor.traffic import (
    MAX_KEPT,
    NOT_CAPTURING,
    TrafficDetail,
    TrafficPage,
    TrafficSummary,
)
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import encode, plain, present

_LAST = 20
_ARROWS = {
    "fromClient": "client -> hub          ",
    "toServer": "          hub -> server",
    "fromServer": "          hub <- server",
    "toClient": "client <- hub          ",
}


@click.command()
@click.option("--server", metavar="KEY", help="Only what reached this server.")
@click.option("--name", metavar="PATTERN", help="Only this tool, prompt or resource.")
@click.option("--method", metavar="PATTERN", help="Only this method, as in 'tools/*'.")
@click.option("--client", metavar="PATTERN", help="Only clients whose name begins so.")
@click.option("--principal", metavar="PATTERN", help="Only this token or user.")
@click.option("--bundle", metavar="NAME", help="Only what came in by this bundle.")
@click.option("--errors", is_flag=True, help="Only what went wrong.")
@click.option(
    "-n",
    "--last",
    type=click.IntRange(0, MAX_KEPT),
    metavar="N",
    help=f"Begin with the last N.  [default: {_LAST}; all with --save]",
)
@click.option(
    "-f",
    "--follow/--no-follow",
    default=None,
    help="Go on until interrupted.  [default: follow, except with --save]",
)
@click.option("--full", is_flag=True, help="Show each message of both legs.")
@click.option(
    "--save",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Write a trace for `mcpyard replay`. With --server, it is of that server alone.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, one object a line.")
def trace(
    last: int | None,
    follow: bool | None,
    full: bool,
    save: Path | None,
    as_json: bool,
    **filters: Any,
) -> None:
    """Follow the running hub's traffic, or save it. Secrets are masked."""
    if save and full:
        raise click.UsageError("--save prints no messages, so it does not go with --full.")
    follow = not save if follow is None else follow
    query = present(**filters, limit=(MAX_KEPT if save else _LAST) if last is None else last)
    if save:
        _save(_stream("/recording", query | {"follow": follow}), save, follow, as_json)
        return
    with suppress(KeyboardInterrupt):
        if full:
            line = None
            for line in _stream("/export", query | {"follow": follow}):
                _show_detail(msgspec.convert(line, TrafficDetail), as_json)
            if line is None and not follow:
                _say_none(follow)
        else:
            for number, line in enumerate(_stream("/live" if follow else "", query)):
                page = msgspec.convert(line, TrafficPage)
                _show_page(page, as_json)
                if not (number or page.exchanges):
                    _say_none(follow)
        if follow:
            say("The hub has stopped.")


def _stream(route: str, query: dict[str, Any]) -> Iterator[dict[str, Any]]:
    home = Home.find()
    if (hub := running_hub(home)) is None:
        raise MCPError(
            "No hub is running. Start one with `mcpyard serve`, or open an editor that uses it."
        )
    headers = {"authorization": f"Bearer {owner_token(home)}"}
    with closing(http.client.HTTPConnection(urlsplit(hub.origin).netloc)) as connection:
        try:
            connection.request("GET", f"/api/traffic{route}?{urlencode(query)}", headers=headers)
            for data in connection.getresponse():
                line = json.loads(data)
                if isinstance(line.get("error"), str):
                    raise MCPError(line["error"])
                yield line
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise MCPError(f"The connection to the hub broke: {error}.") from None


def _show_page(page: TrafficPage, as_json: bool) -> None:
    if not page.capturing:
        raise MCPError(NOT_CAPTURING)
    _say_missed(page.missed)
    for summary in page.exchanges:
        if as_json:
            show_json_line(plain(summary))
        else:
            _show_summary(summary)


def _show_summary(summary: TrafficSummary) -> None:
    moment = datetime.fromtimestamp(summary.began).time().isoformat("milliseconds")
    took = "" if summary.ms is None or summary.kind != "request" else f"{summary.ms:.1f} ms"
    who = f"{summary.client or summary.principal}{f' -> {summary.server}' * bool(summary.server)}"
    what = " ".join(filter(None, [summary.method or f"({summary.kind})", summary.name]))
    rest = f"{took:>10}  {what}  [{who}]{f'  {summary.error}' * bool(summary.error)}"
    colour = (
        "red" if summary.verdict in FAULTS else "green" if summary.verdict == "ok" else "yellow"
    )
    verdict = click.style(f"{summary.verdict:9}", fg=colour)
    rest = printable(rest).replace("\n", " ")
    click.echo(f"{moment} {f'#{summary.id}':>6} {verdict}{rest}", color=_colour())


def _colour() -> bool | None:
    return False if os.environ.get("NO_COLOR") else None


def _show_detail(detail: TrafficDetail, as_json: bool) -> None:
    _say_missed(detail.missed)
    if as_json:
        show_json_line(plain(detail))
        return
    _show_summary(detail.summary)
    lines = [
        f"{m.ms:9.1f} ms  {_ARROWS[m.way]}  {m.text.strip()}{f'… ({m.size} bytes)' * m.cut}"
        for m in detail.messages
    ]
    if detail.dropped:
        lines.append(f"    {detail.dropped} messages from the middle were not kept.")
    for line in [*lines, *(f"    * {change}" for change in detail.changes), ""]:
        show(line.replace("\n", " "))


def _say_none(follow: bool) -> None:
    say("Waiting for traffic. Press Ctrl-C to finish." if follow else "No exchange matches.")


def _say_missed(count: int) -> None:
    if count:
        say(f"{count} exchanges came too fast to be shown.")


def _save(lines: Iterator[dict[str, Any]], path: Path, follow: bool, as_json: bool) -> None:
    """A file is replaced only once the hub has answered, and is whole after each line."""
    header, counts = next(lines, None), {"call": 0, "note": 0}
    if header is None:
        raise MCPError("The hub has stopped.")
    try:
        with (
            open(path, "wb", 0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file,
            suppress(KeyboardInterrupt),
        ):
            file.write(encode(header) + b"\n")
            if follow:
                say(f"Saving to {path}. Press Ctrl-C to finish.")
            for line in lines:
                file.write(encode(line) + b"\n")
                counts[line["type"]] += 1
                if line["type"] == "note":
                    say(line["text"])
    except OSError as error:
        raise MCPError(f"{path} cannot be written: {error.strerror}.") from None
    if as_json:
        show_json_line({"file": str(path), "calls": counts["call"], "leftOut": counts["note"]})
    else:
        say(f"Saved the lists and {counts['call']} call{'s' * (counts['call'] != 1)} to {path}.")
