"""Where the hubs that share a database reach each other."""

import time

import sqlalchemy as sa

from mcpyard.store.changes import announce
from mcpyard.store.clock import begin_writing
from mcpyard.store.tables.hub import replicas

REPLICAS = "replicas"  # The topic of changes.
RENEWAL_SECONDS = 600
_FORGOTTEN_SECONDS = 6 * RENEWAL_SECONDS


def enlist(connection: sa.Connection, replica_id: str, url: str) -> None:
    """The list says where to look. Whether one is alive is found out by asking it."""
    begin_writing(connection)
    now, column = time.time(), replicas.c
    stale = (column.stamp == replica_id) | (column.seen_at < now - _FORGOTTEN_SECONDS)
    connection.execute(replicas.delete().where(stale))
    connection.execute(replicas.insert().values(stamp=replica_id, url=url, seen_at=now))
    announce(connection, REPLICAS)


def leave(connection: sa.Connection, replica_id: str) -> None:
    begin_writing(connection)
    connection.execute(replicas.delete().filter_by(stamp=replica_id))
    announce(connection, REPLICAS)


def addresses(connection: sa.Connection) -> dict[str, str]:
    return {row.stamp: row.url for row in connection.execute(replicas.select())}


def own_address(connection: sa.Connection) -> str | None:
    """This machine's, as PostgreSQL sees it."""
    address: str | None = connection.scalar(sa.text("SELECT host(inet_client_addr())"))
    return address
