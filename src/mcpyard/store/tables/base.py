"""What all tables belong to, and those that order and announce changes to the others."""

from sqlalchemy import BigInteger, Column, MetaData, String, Table
from sqlalchemy.types import TypeEngine

metadata = MetaData()

CHANNEL = "mcpyard_changes"  # On PostgreSQL, notified when a topic changes.


def sorted_text(length: int) -> TypeEngine[str]:
    """Text that sorts by code point on either database, whatever the server's locale."""
    return String(length).with_variant(String(length, collation="C"), "postgresql")


# One row.
clock = Table(
    "clock",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("written_at", BigInteger, nullable=False),
)

topics = Table(
    "topics",
    metadata,
    Column("name", String(32), primary_key=True),
    Column("revision", BigInteger, nullable=False),
)
