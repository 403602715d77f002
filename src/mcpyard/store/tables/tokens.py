"""Named tokens."""

from sqlalchemy import BigInteger, Boolean, Column, LargeBinary, String, Table

from mcpyard.store.tables.base import metadata

# A row is never changed, only added or removed. Times are microseconds since the epoch.
tokens = Table(
    "tokens",
    metadata,
    Column("name", String(64), primary_key=True),
    Column("digest", String(64), nullable=False),  # SHA-256, in hexadecimal.
    Column("bundles", LargeBinary, nullable=False),  # JSON: a list, or null for everything.
    Column("is_admin", Boolean, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger),
)
