"""`mcpyard login`."""

import click


@click.command()
def login() -> None:
    raise click.ClickException("This command is not built yet.")
