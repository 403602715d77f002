"""`mcpyard approvals`."""

import click


@click.command()
def approvals() -> None:
    raise click.ClickException("This command is not built yet.")
