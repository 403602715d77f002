"""`mcpyard database`."""

import time

import click

from mcpyard.cli.desk import Desk, at_desk, report
from mcpyard.cli.progress import Display
from mcpyard.cli.terminal import json_option
from mcpyard.config.home import Home
from mcpyard.store import moving
from mcpyard.store.clock import begin_writing
from mcpyard.store.database import chosen_url
from mcpyard.wire.errors import MCPError
from mcpyard.wire.types import Progress

_PROGRESS_SECONDS = 0.5


@click.group()
def database() -> None:
    """Look after the database."""


@database.command()
@json_option
def move(as_json: bool) -> None:
    """Move the database to PostgreSQL. MCPYARD_DATABASE_URL must name an empty one."""
    if not (url := chosen_url()):
        raise MCPError("Set MCPYARD_DATABASE_URL to postgresql://USER:PASSWORD@HOST/DATABASE.")
    file, shown_at = Home.find().database_file, 0.0
    with Display("Moving") as display:

        def on_progress(table: str, done: int, total: int) -> None:
            nonlocal shown_at
            if done == total or time.monotonic() - shown_at > _PROGRESS_SECONDS:
                shown_at = time.monotonic()
                display.update(Progress(done, total, table))

        counts = moving.move(file, url, on_progress)

    async def leave_a_record(desk: Desk) -> str:
        await desk.database.run(begin_writing)
        return desk.database.name

    name, kept = at_desk(leave_a_record), moving.moved_file(file)
    lines = [
        f"Moved {sum(counts.values()):,} rows to {name}. The old file is now {kept}.",
        "From now on, set MCPYARD_DATABASE_URL for every hub and every command.",
    ]
    report({"database": name, "rows": counts, "kept": str(kept)}, as_json, lines)
