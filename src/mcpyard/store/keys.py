"""Random keys that all the hubs on one database share."""

import os

import sqlalchemy as sa

from mcpyard.store.clock import begin_writing
from mcpyard.store.tables.hub import keys


def shared_key(connection: sa.Connection, name: str) -> bytes:
    begin_writing(connection)
    secret: bytes | None = connection.scalar(sa.select(keys.c.secret).filter_by(name=name))
    if secret is None:
        secret = os.urandom(32)
        connection.execute(keys.insert().values(name=name, secret=secret))
    return secret
