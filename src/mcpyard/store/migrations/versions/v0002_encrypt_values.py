"""Encrypt how each server that is enabled from the registry starts, since that has its values."""

import base64
import json

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_additions = sa.table(
    "additions", sa.column("kind"), sa.column("key"), sa.column("body", sa.LargeBinary)
)


def upgrade() -> None:
    connection = op.get_bind()
    cipher = connection.get_execution_options().get("cipher")
    if connection.dialect.name == "sqlite":  # Or the clear text would stay in its free space.
        connection.exec_driver_sql("PRAGMA secure_delete=ON")
    for _, key, body in connection.execute(_additions.select().filter_by(kind="servers")).all():
        assert cipher
        server = json.loads(body)
        private = json.dumps([server.pop("entry"), server.pop("shown")])
        encrypted = cipher.encrypt(private, f"enabled {key}".encode())
        server["encrypted"] = base64.b64encode(encrypted).decode()
        row = _additions.update().filter_by(kind="servers", key=key)
        connection.execute(row.values(body=json.dumps(server).encode()))
