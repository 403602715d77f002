"""`mcpyard run`, and the options that it shares with `serve`."""

import importlib.util
import re
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path

import click
from click.core import ParameterSource

from mcpyard.server.serve import importing
from mcpyard.server.server import Server
from mcpyard.transport.stdio import claim_stdio
from mcpyard.wire.errors import MCPError

_FILE = click.Path(dir_okay=False, path_type=Path)
_FOR_HTTP = ("host", "port", "no_auth", "allowed_hosts", "tls_cert", "tls_key", "advertise")

host_option = click.option(
    "--host", default="127.0.0.1", show_default=True, help="Address to listen on."
)
allow_host_option = click.option(
    "--allow-host",
    "allowed_hosts",
    multiple=True,
    metavar="NAME",
    help="A name by which clients or web pages reach it. May be repeated.",
)
tls_cert_option = click.option(
    "--tls-cert", type=_FILE, help="Serve HTTPS with this PEM certificate, and its chain."
)
tls_key_option = click.option(
    "--tls-key", type=_FILE, help="The certificate's private key, if it is in a file of its own."
)


def refuse_http_options(remedy: str) -> None:
    """On stdio they would have no effect."""
    context = click.get_current_context()
    for option in context.command.params:
        is_given = context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE
        if option.name in _FOR_HTTP and is_given:
            raise click.UsageError(f"{option.opts[0]} is for HTTP. {remedy}")


@click.command()
@click.argument("file", metavar="FILE[:NAME]")
@click.option("--port", type=click.IntRange(0, 65535), help="Serve HTTP on this port.")
@host_option
@allow_host_option
@tls_cert_option
@tls_key_option
def run(
    file: str,
    port: int | None,
    host: str,
    allowed_hosts: tuple[str, ...],
    tls_cert: Path | None,
    tls_key: Path | None,
) -> None:
    """Run one Python server, on stdio unless given a port.

    NAME is the variable that holds the Server. It is needed only if the file has several.
    """
    if port is None:
        refuse_http_options("Give a --port too.")
        claim_stdio()  # Before the import, which may print.
    named = re.fullmatch(r"(.+):(\w+)", file)
    path, name = (named[1], named[2]) if named else (file, None)
    server = _find_server(Path(path), name)
    server.run(port, host=host, allowed_hosts=allowed_hosts, tls_cert=tls_cert, tls_key=tls_key)


def _find_server(path: Path, name: str | None) -> Server:
    if not path.is_file():
        raise MCPError(f"There is no file {path}.")
    variables = _import(path)
    servers = {key: value for key, value in variables.items() if isinstance(value, Server)}
    if name is None:
        outermost = {id(s): s for s in servers.values() if not s._parents}
        if len(outermost) == 1:
            return next(iter(outermost.values()))
    elif name in servers:
        return servers[name]
    if not servers:
        raise MCPError(f"{path} defines no mcpyard.Server at module level.")
    raise MCPError(
        f"Name one of the servers in {path}: " + ", ".join(f"{path}:{s}" for s in servers)
    )


def _import(path: Path) -> dict[str, object]:
    """As a module, not as `__main__`. The file's own call to `run` stays idle in any case."""
    sys.argv[:] = [str(path)]
    sys.path.insert(0, str(path.resolve().parent))
    name = "_mcpyard_served" if path.stem in sys.modules or "." in path.stem else path.stem
    loader = SourceFileLoader(name, str(path.resolve()))
    spec = importlib.util.spec_from_file_location(name, path.resolve(), loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    before = importing.set(True)
    try:
        loader.exec_module(module)
    finally:
        importing.reset(before)
    return vars(module)
