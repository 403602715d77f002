"""Moving a home's database from SQLite to PostgreSQL."""

from collections.abc import Callable
from pathlib import Path

import sqlalchemy as sa
from msgspec.structs import replace

from mcpyard.config.home import Home
from mcpyard.core.faults import Conflict, NotFound
from mcpyard.store.bulk import insert_rows
from mcpyard.store.clock import begin_writing, last_write
from mcpyard.store.database import Database
from mcpyard.store.tables import metadata
from mcpyard.store.tables.base import clock
from mcpyard.store.tables.hub import keys

_ROWS_AT_ONCE = 1000
_OWN_CONNECTIONS = 2
_SEEDED = (clock, keys)  # A new database has rows in these.
_CONNECTIONS = sa.text(
    "SELECT count(*) FROM pg_stat_activity "
    "WHERE datname = current_database() AND application_name = current_setting('application_name')"
)

OnRows = Callable[[str, int, int], None]
"""Gets the table that is being copied, and the rows done and to do in all."""


def moved_file(file: Path) -> Path:
    return file.with_name(f"{file.name}.moved")


def move(home: Home, on_progress: OnRows) -> dict[str, int]:
    """All of it or nothing. Returns the rows of each table.

    The file is then renamed, so that nothing goes on trusting the tokens in it.
    """
    file, local = home.database_file, replace(home, database_url="")
    if not file.exists():
        raise NotFound(f"There is nothing to move: {file} does not exist.")
    Database.once(local, last_write)
    if Path(f"{file}-wal").exists():  # The last to close the database removes it.
        raise Conflict(
            f"{file} is in use. Run `mcpyard stop`, and close the clients that have a private hub."
        )

    def from_source(source: sa.Connection) -> dict[str, int]:
        begin_writing(source)
        return Database.once(home, lambda target: _copy_table(source, target, on_progress))

    counts = Database.once(local, from_source)
    file.replace(moved_file(file))
    return counts


def _copy_table(
    source: sa.Connection, target: sa.Connection, on_progress: OnRows
) -> dict[str, int]:
    begin_writing(target)
    _refuse_if_used(target)
    for table in _SEEDED:
        target.execute(table.delete())
    tables = metadata.sorted_tables
    counts = {t.name: source.scalar(sa.select(sa.func.count()).select_from(t)) or 0 for t in tables}
    done, total = 0, sum(counts.values())
    for table in tables:
        for rows in source.execute(table.select()).partitions(_ROWS_AT_ONCE):
            insert_rows(target, table, rows)
            done += len(rows)
            on_progress(table.name, done, total)
        if (counter := table.autoincrement_column) is not None:
            sequence = sa.func.pg_get_serial_sequence(table.name, counter.name)
            target.execute(sa.select(sa.func.setval(sequence, sa.func.max(counter))))
    return counts


def _refuse_if_used(target: sa.Connection) -> None:
    tables = [table for table in metadata.sorted_tables if table not in _SEEDED]
    if used := [table.name for table in tables if target.execute(table.select().limit(1)).first()]:
        raise Conflict(
            f"The PostgreSQL database is in use: it has rows in {', '.join(used)}. "
            "Nothing was moved. Create an empty one, and name it in MCPYARD_DATABASE_URL."
        )
    if target.execute(_CONNECTIONS).scalar_one() > _OWN_CONNECTIONS:
        raise Conflict("The PostgreSQL database is in use: a hub is connected. Stop it first.")
