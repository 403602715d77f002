"""The audit log."""

from sqlalchemy import BigInteger, Column, Connection, Index, Integer, String, Table, event, text

from mcpyard.store.tables.base import metadata

_strangers = Index("audit_strangers", "seq")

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
    _strangers,
)


@event.listens_for(audit_records, "before_create")
def _index_only_strangers(table: Table, connection: Connection, **_: object) -> None:
    """To name PostgreSQL's option at once would load its dialect, at every start of every hub."""
    _strangers.dialect_options[connection.dialect.name]["where"] = text("principal = ''")


# One row. Writers hold it until they commit, so records become visible in the order of `seq`.
audit_head = Table(
    "audit_head",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("seq", BigInteger, nullable=False),
    Column("position", BigInteger, nullable=False),
)
