"""`mcpyard inspect`."""

import click


@click.command()
def inspect() -> None:
    raise click.ClickException("This command is not built yet.")
