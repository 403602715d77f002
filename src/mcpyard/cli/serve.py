"""`mcpyard serve`."""

import socket
from pathlib import Path

import click

from mcpyard.auth.owner import OwnerCheck, as_owner, owner_token
from mcpyard.cli.terminal import log_to_stderr, say, verbose_option
from mcpyard.config.home import Home
from mcpyard.config.model import Config, default_config
from mcpyard.config.reading import read_config
from mcpyard.config.running import announced
from mcpyard.hub.hub import Hub
from mcpyard.hub.upstream import Upstream
from mcpyard.transport import loop
from mcpyard.transport.http.app import Authenticate
from mcpyard.transport.http.endpoint import Endpoint
from mcpyard.transport.http.guard import SiteGuard, is_loopback
from mcpyard.transport.stdio import claim_stdio, serve_stdio
from mcpyard.web.app import HubApp
from mcpyard.wire.methods import PROMPTS, RESOURCES, TEMPLATES, TOOLS

DEFAULT_PORT = 7337


@click.command()
@click.argument("config", required=False, type=click.Path(path_type=Path))
@click.option("--host", default="127.0.0.1", show_default=True, help="Address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=DEFAULT_PORT,
    show_default=True,
    help="0 picks a free one.",
)
@click.option("--no-auth", is_flag=True, help="Ask for no token. Only on a loopback address.")
@click.option(
    "--allow-host",
    "allowed_hosts",
    multiple=True,
    metavar="NAME",
    help="A name by which clients or web pages reach the hub. May be repeated.",
)
@click.option("--stdio", is_flag=True, help="Serve one client on standard input and output.")
@verbose_option
def serve(
    config: Path | None,
    host: str,
    port: int,
    no_auth: bool,
    allowed_hosts: tuple[str, ...],
    stdio: bool,
    verbose: bool,
) -> None:
    """Serve all the servers of an mcpServers file at one endpoint.

    Without CONFIG, it serves your own configuration or, if you have none, the built-in server.
    """
    if stdio:
        claim_stdio()
    log_to_stderr(verbose=verbose)
    home = Home.find()
    settings = _load(config, home)
    hub = Hub(settings, home.era_cache, _StateReport())
    if stdio:
        _describe(settings, home)
        loop.run(_on_stdio(hub))
        return
    from mcpyard.transport.http.listener import bind

    with bind(host, port) as listening:
        if no_auth and not is_loopback(listening.getsockname()[0]):
            raise click.UsageError(f"--no-auth would let anyone on the network in through {host}.")
        authenticate = as_owner if no_auth else OwnerCheck(owner_token(home))
        guard = SiteGuard(
            [host, *allowed_hosts], "If it is yours, start the hub with --allow-host."
        )
        loop.run(_on_http(hub, home, listening, guard, authenticate))


def _load(path: Path | None, home: Home) -> Config:
    if path is None and not home.config_file.exists():
        return default_config()
    return read_config(path or home.config_file)


async def _on_stdio(hub: Hub) -> None:
    async with hub:
        await serve_stdio(hub.service)


async def _on_http(
    hub: Hub, home: Home, listening: socket.socket, guard: SiteGuard, authenticate: Authenticate
) -> None:
    from mcpyard.transport.http.listener import origin_of, serve_http

    origin = origin_of(listening)
    endpoint = Endpoint(hub.service)
    with announced(home, origin) as is_default:
        _greet(origin, needs_token=authenticate is not as_owner, is_default=is_default)
        _describe(hub.config, home)
        async with hub:
            await serve_http(HubApp(endpoint, guard, authenticate), listening, endpoint.drain)


def _greet(origin: str, *, needs_token: bool, is_default: bool) -> None:
    headers = ', "headers": {"Authorization": "Bearer TOKEN"}' if needs_token else ""
    say(f"mcpyard is serving at {origin}/mcp\n")
    say("To connect a client, add this to its mcpServers:")
    say(f'  "mcpyard": {{"type": "http", "url": "{origin}/mcp"{headers}}}')
    if needs_token:
        say("`mcpyard token` prints the TOKEN.")
    say(f"A client that has only HTTP+SSE uses {origin}/sse.")
    say(f"To try it from here: mcpyard list{'' if is_default else f' --server {origin}/mcp'}\n")


def _describe(config: Config, home: Home) -> None:
    if config.path is None:
        say(f"Serving the built-in server. Add your own to {home.config_file}, or name a file.")
    elif not config.servers:
        say(f"{config.path} lists no servers.")
    for warning in config.warnings:
        say(warning)
    for key in config.servers.keys() - config.enabled.keys():
        say(f"{key}: disabled")


class _StateReport:
    """Prints each server's state as it changes, but a failure that repeats only once."""

    def __init__(self) -> None:
        self._last: dict[str, str] = {}

    def __call__(self, upstream: Upstream) -> None:
        if upstream.state == "starting" and upstream.failure:
            return
        line = f"{upstream.key}: {upstream.state}"
        if upstream.state == "failed":
            line += f". {upstream.failure}"
        elif upstream.state == "ready" and (listing := upstream.listing):
            kinds = {"tool": TOOLS, "prompt": PROMPTS, "resource": RESOURCES, "template": TEMPLATES}
            counts = {noun: len(listing.items(kind)) for noun, kind in kinds.items()}
            offers = [
                f"{n} {noun}{'s' * (n != 1)}" for noun, n in counts.items() if n or noun == "tool"
            ]
            line += f" ({', '.join(offers)}; MCP {upstream.revision})"
        if self._last.get(upstream.key) != line:
            self._last[upstream.key] = line
            say(line)
