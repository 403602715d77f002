"""`mcpyard trace`."""

import click


@click.command()
def trace() -> None:
    raise click.ClickException("This command is not built yet.")
