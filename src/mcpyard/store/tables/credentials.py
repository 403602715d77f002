"""What OAuth gave each principal for each server."""

from sqlalchemy import BigInteger, Column, LargeBinary, String, Table

from mcpyard.store.tables.base import metadata

credentials = Table(
    "credentials",
    metadata,
    Column("principal", String, primary_key=True),
    Column("server", String, primary_key=True),  # Its key in a configuration, or its URL.
    Column("address", String(64), primary_key=True),  # A digest of its URL.
    Column("encrypted", LargeBinary, nullable=False),
    Column("logged_in_at", BigInteger),  # Microseconds. Null if a hub got the token by itself.
    Column("locked_at", BigInteger),  # While someone renews the token; it tells holders apart too.
)
