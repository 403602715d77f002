"""`mcpyard audit`."""

import click


@click.command()
def audit() -> None:
    raise click.ClickException("This command is not built yet.")
