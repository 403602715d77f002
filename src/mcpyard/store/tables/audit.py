"""The audit log."""

from sqlalchemy import BigInteger, Column, Index, Integer, String, Table, text

from mcpyard.store.tables.base import metadata

_STRANGER = text("principal = ''")

# What does not apply is empty and not null, which SQLite's driver is several times slower to bind.
audit_records = Table(
    "audit_records",
    metadata,
    Column("time", BigInteger, nullable=False),  # Microseconds since the epoch.
    Column("id", String, nullable=False),
    Column("kind", String, nullable=False),
    Column("principal", String, nullable=False),
    Column("name", String, nullable=False),
    Column("outcome", String, nullable=False),
    Column("round", Integer, nullable=False),
    Column("client", String, nullable=False),
    Column("server", String, nullable=False),
    Column("duration", BigInteger, nullable=False),  # Microseconds.
    Column("reason", String, nullable=False),
    Column("arguments", String, nullable=False),  # JSON.
    Column("details", String, nullable=False),  # JSON.
    Column("position", BigInteger, nullable=False),  # The bytes that the log had taken by then.
    # As an INTEGER it is SQLite's own row id, and needs no index.
    Column(
        "seq", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False
    ),
    Index("audit_strangers", "seq", sqlite_where=_STRANGER, postgresql_where=_STRANGER),
)

# One row. Writers hold it until they commit, so records become visible in the order of `seq`.
audit_head = Table(
    "audit_head",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("seq", BigInteger, nullable=False),
    Column("position", BigInteger, nullable=False),
)
