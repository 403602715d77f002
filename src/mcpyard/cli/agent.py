"""`mcpyard agent`."""

import click


@click.command()
def agent() -> None:
    raise click.ClickException("This command is not built yet.")
