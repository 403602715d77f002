"""What all tables belong to, and those that order and announce changes to the others."""

from sqlalchemy import BigInteger, Column, MetaData, String, Table

metadata = MetaData()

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
