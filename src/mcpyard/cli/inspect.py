"""`mcpyard inspect`."""

import logging
import os
import re
import threading
import webbrowser
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from msgspec.structs import replace

from mcpyard.auth.owner import owner_token
from mcpyard.cli.arguments import header_option
from mcpyard.cli.reaching import (
    names_config,
    parse_header,
    protocol_option,
    refuse_a_slip,
    typed_commands_environment,
)
from mcpyard.cli.terminal import json_option, log_to_stderr, show, show_json, verbose_option
from mcpyard.cli.visiting import command
from mcpyard.client.targets import resolve
from mcpyard.config.home import Home, write_private
from mcpyard.config.launch import REFERENCE
from mcpyard.config.model import ServerEntry, legal
from mcpyard.transport import loop
from mcpyard.transport.dialing import Address, Command
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import encode

log = logging.getLogger("mcpyard")

_RUNNERS = re.compile(r"(python[\d.]*|node|npx|uvx?|bunx?|deno|docker|run|mcpyard)(\.exe)?|-.*")


@click.command()
@click.argument("target", required=False)
@header_option
@protocol_option
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: a free one.")
@click.option("--no-browser", is_flag=True, help="Only print the link.")
@json_option
@verbose_option
def inspect(
    target: str | None,
    headers: tuple[str, ...],
    protocol: str | None,
    port: int,
    no_browser: bool,
    as_json: bool,
    verbose: bool,
) -> None:
    """Open the inspector in a browser.

    TARGET is a URL, a command in quotes, a Python file or an mcpServers file. It gets a hub of its
    own, until Ctrl-C. Without TARGET, the running hub is opened.
    """

    def offer(link: str) -> None:
        if as_json:
            show_json({"url": link})
        else:
            show(link)
        if not no_browser:  # Some browsers return only when they are closed.
            threading.Thread(target=webbrowser.open, args=[link], daemon=bool(target)).start()

    home, is_file = Home.find(), target is not None and names_config(target)
    if (headers or protocol) and (target is None or is_file):
        raise click.UsageError("--header and --protocol go with one server as the TARGET.")
    if target is None:
        if port:
            raise click.UsageError("--port goes with a TARGET. The running hub has its own.")
        offer(_link_of_running_hub(home))
        return
    log_to_stderr(verbose=verbose)
    if is_file:
        _serve(Path(target), home, target, port, offer)
        return
    refuse_a_slip(target)
    key, entry = _server_for(target, dict(map(parse_header, headers)), protocol)
    with TemporaryDirectory(prefix="mcpyard-") as folder:
        file = Path(folder, "mcp.json")
        write_private(file, encode({"mcpServers": {key: entry}}))
        _serve(file, home if entry.url else _apart(home, Path(folder)), target, port, offer)


def _apart(home: Home, folder: Path) -> Home:
    """What is learned of a passing command must not mix with the records of a like-named server."""
    apart = replace(home, state=folder, database_url="")
    write_private(apart.token_file, owner_token(home).encode())
    return apart


def _link_of_running_hub(home: Home) -> str:
    link: str | None = loop.run(command(home, "link"))
    if link is None:
        raise MCPError("No hub is running. Start one with `mcpyard serve`, or name a TARGET.")
    return link


def _serve(file: Path, home: Home, target: str, port: int, offer: Callable[[str], None]) -> None:
    from mcpyard.app.hub import Hub
    from mcpyard.app.reloading import ConfigSource
    from mcpyard.cli.serve import serve_http
    from mcpyard.web.page import InspectorPage

    def greet(origin: str, page: InspectorPage, is_the_one: bool) -> None:
        log.info("A private hub is serving at %s/mcp until Ctrl-C. This link works once:", origin)
        offer(page.link(origin))

    inspected = os.fsencode(target).decode(errors="replace")
    serve_http(Hub(ConfigSource(file, home)), greet, port=port, inspected=inspected)


def _server_for(
    target: str, headers: dict[str, str], protocol: str | None
) -> tuple[str, ServerEntry]:
    """Its tools keep their own names, and get their arguments exactly as they were typed."""
    try:
        place = resolve(target, headers, {}, None, None, protocol).place
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="TARGET") from None
    entry = ServerEntry(prefix="", protocol=protocol, keep_alive=True, validate=False)
    if isinstance(place, Address):
        from mcpyard.auth.oauth.attaching import stored_name

        entry.url = _literal(place.url)
        entry.headers = {header: _literal(value) for header, value in headers.items()}
        return stored_name(place.url), entry  # The key under which `mcpyard login URL` stores.
    assert isinstance(place, Command)
    entry.command, *entry.args = map(_literal, place.argv)
    names = filter(str.isidentifier, typed_commands_environment())
    entry.env = {variable: f"${{env:{variable}}}" for variable in names}
    words = (Path(word).name for word in place.argv)
    name = next((Path(word).stem for word in words if not _RUNNERS.fullmatch(word)), "")
    return legal(name).strip("_")[:40] or "server", entry


def _literal(text: str) -> str:
    """The shell has had its turn, so what looks like a variable is text."""
    return REFERENCE.sub(lambda match: f"${match[0]}", text)
