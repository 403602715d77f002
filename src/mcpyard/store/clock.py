"""Times as the database keeps them, and the order of writes to what users keep in it."""

import time
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa

from mcpyard.store.tables.base import clock

_EPOCH = datetime.fromtimestamp(0, UTC)
_TICK = timedelta(microseconds=1)


def microseconds(moment: datetime) -> int:
    return (moment - _EPOCH) // _TICK


def moment(ticks: int) -> datetime:
    return _EPOCH + ticks * _TICK


def begin_writing(connection: sa.Connection) -> int:
    """Waits for other writers, and returns a time later than any of theirs, in microseconds.

    It must come first in the transaction: SQLite cannot make one that has read wait its turn.
    """
    now, last = time.time_ns() // 1000, clock.c.written_at
    connection.execute(clock.update().values(written_at=sa.case((last < now, now), else_=last + 1)))
    return last_write(connection)


def start_over(connection: sa.Connection) -> None:
    """Lets a transaction that has only read go on to write. What it read may be out of date."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("ROLLBACK")
        connection.exec_driver_sql("BEGIN IMMEDIATE")


def last_write(connection: sa.Connection) -> int:
    return int(connection.execute(sa.select(clock.c.written_at)).scalar_one())
