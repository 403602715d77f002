"""The order of writes to what users keep in the database."""

import time

import sqlalchemy as sa

from mcpyard.store.tables.base import clock


def begin_writing(connection: sa.Connection) -> int:
    """Waits for other writers, and returns a time later than any of theirs, in microseconds.

    It must come first in the transaction: SQLite cannot make one that has read wait its turn.
    """
    now, last = time.time_ns() // 1000, clock.c.written_at
    connection.execute(clock.update().values(written_at=sa.case((last < now, now), else_=last + 1)))
    return last_write(connection)


def last_write(connection: sa.Connection) -> int:
    return int(connection.execute(sa.select(clock.c.written_at)).scalar_one())
