"""`mcpyard replay`."""

import click


@click.command()
def replay() -> None:
    raise click.ClickException("This command is not built yet.")
