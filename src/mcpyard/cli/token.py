"""`mcpyard token`."""

import click

from mcpyard.auth.owner import owner_token
from mcpyard.cli.terminal import json_option, show, show_json
from mcpyard.config.home import Home


@click.command()
@json_option
def token(as_json: bool) -> None:
    """Print the owner's bearer token."""
    value = owner_token(Home.find())
    if as_json:
        show_json({"token": value})
    else:
        show(value)
