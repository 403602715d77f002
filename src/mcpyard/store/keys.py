"""Random keys that all the hubs on one database share."""

import os

import sqlalchemy as sa

from mcpyard.store.clock import begin_writing, start_over
from mcpyard.store.tables.hub import keys


def shared_key(connection: sa.Connection, name: str) -> bytes:
    """It waits for other writers only if the key has yet to be made."""
    query = sa.select(keys.c.secret).filter_by(name=name)
    secret: bytes | None = connection.scalar(query)
    if secret is None:
        start_over(connection)
        begin_writing(connection)
        secret = connection.scalar(query)
    return secret or make_key(connection, name)


def make_key(connection: sa.Connection, name: str) -> bytes:
    secret = os.urandom(32)
    connection.execute(keys.insert().values(name=name, secret=secret))
    return secret
