"""Inserting many rows, at a fraction of what SQLAlchemy spends on each."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import sqlalchemy as sa

_MOST_AT_ONCE = 128


def insert_rows(connection: sa.Connection, table: sa.Table, rows: Sequence[Sequence[Any]]) -> None:
    """Each row has every column, in order, as text, bytes or a number."""
    driver: Any = connection.connection.driver_connection
    if connection.dialect.name == "postgresql":
        with driver.cursor() as cursor, cursor.copy(f"COPY {_target(table)} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
        return
    # `executemany` would hand the interpreter's lock to the event loop and back for each row.
    done = 0
    while left := len(rows) - done:
        count = min(1 << left.bit_length() - 1, _MOST_AT_ONCE)  # Few sizes, so all stay prepared.
        values = tuple(chain.from_iterable(rows[done : done + count]))
        driver.execute(_insert(table, count), values)
        done += count


def _target(table: sa.Table) -> str:
    columns = ", ".join(f'"{column.name}"' for column in table.columns)
    return f'"{table.name}" ({columns})'


@lru_cache(maxsize=64)
def _insert(table: sa.Table, count: int) -> str:
    row = f"({','.join('?' * len(table.columns))})"
    return f"INSERT INTO {_target(table)} VALUES {','.join([row] * count)}"  # noqa: S608
