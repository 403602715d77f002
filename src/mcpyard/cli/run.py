"""`mcpyard run`."""

import importlib.util
import re
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path

import click

from mcpyard.cli.listening import (
    allow_host_option,
    host_option,
    refuse_http_options,
    tls_cert_option,
    tls_key_option,
)
from mcpyard.server.server import Server
from mcpyard.server.serving import importing
from mcpyard.transport.stdio import claim_stdio
from mcpyard.wire.errors import MCPError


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
