"""Read-only access to a SQLite database.

Try it with `SQLITE_DATABASE=shop.db mcpyard run examples/sqlite_server.py`.
"""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from mcpyard import Server, ToolError
from mcpyard.types import ToolAnnotations

DATABASE = Path(os.environ.get("SQLITE_DATABASE", "")).expanduser().resolve()
MAX_SECONDS = float(os.environ.get("SQLITE_MAX_SECONDS", 5))
MAX_ROWS = 1000
MAX_BYTES = 1_000_000
READING = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}

if not DATABASE.is_file():
    raise SystemExit("Set SQLITE_DATABASE to the path of an existing database.")

server = Server("sqlite", version="1.0.0")


def authorize(action: int, table: str | None, *details: str | None) -> int:
    """A read-only connection alone would still let ATTACH and VACUUM INTO reach other files."""
    # SQLite asks for this when it opens a virtual table such as json_each. Nothing is written.
    opens_virtual_table = action == sqlite3.SQLITE_UPDATE and table == "sqlite_master"
    return sqlite3.SQLITE_OK if action in READING or opens_virtual_table else sqlite3.SQLITE_DENY


@contextmanager
def reading() -> Iterator[sqlite3.Connection]:
    """A connection for each call, since plain functions run on several threads."""
    deadline = time.monotonic() + MAX_SECONDS
    try:
        uri = f"{DATABASE.as_uri()}?mode=ro"
        with closing(sqlite3.connect(uri, MAX_SECONDS, uri=True)) as connection:
            connection.set_authorizer(authorize)
            connection.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
            connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_BYTES)
            yield connection
    except sqlite3.Error as error:
        if time.monotonic() > deadline:
            raise ToolError(f"The query was stopped after {MAX_SECONDS:g} s. Narrow it.") from None
        raise ToolError(f"SQLite: {error}. Send one SELECT statement.") from None


@server.resource("sqlite://schema", mime_type="text/x-sql")
def schema() -> str:
    """The statements that define the tables, views and indexes."""
    with reading() as connection:
        rows = connection.execute("SELECT sql FROM sqlite_master WHERE sql IS NOT NULL")
        return "".join(f"{sql};\n" for (sql,) in rows)


@dataclass
class Table:
    columns: list[str]
    rows: list[list[Any]]
    truncated: bool = False


@server.tool(
    hint="Read the resource sqlite://schema first.",
    annotations=ToolAnnotations(read_only_hint=True),
)
def run_query(
    sql: str,
    parameters: tuple[str | int | float | None, ...] = (),
    limit: Annotated[int, Meta(ge=1, le=MAX_ROWS)] = 100,
) -> Table:
    """Run one SELECT statement. Blobs come as Base64.

    Args:
        sql: The statement, with ? for each parameter.
        parameters: The values for the question marks.
        limit: The most rows to return.
    """
    with reading() as connection:
        cursor = connection.execute(sql, parameters)
        table = Table([column[0] for column in cursor.description or ()], [])
        size = 0
        for row in cursor:
            size += len(repr(row))
            if len(table.rows) == limit or size > MAX_BYTES:
                table.truncated = True
                break
            table.rows.append(list(row))
        return table


if __name__ == "__main__":
    server.run()
