"""The options that `serve` and `run` share."""

from pathlib import Path

import click
from click.core import ParameterSource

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
