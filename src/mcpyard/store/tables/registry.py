"""The registry, and what is enabled from it."""

from sqlalchemy import BigInteger, Boolean, Column, Index, LargeBinary, String, Table

from mcpyard.store.tables.base import metadata, sorted_text

# Times are microseconds since the epoch, which survive the trip through RFC 3339 exactly.
registry_versions = Table(
    "registry_versions",
    metadata,
    Column("name", sorted_text(200), primary_key=True),
    Column("version", sorted_text(255), primary_key=True),
    Column("status", String(16), nullable=False),
    Column("status_message", String),
    Column("is_latest", Boolean, nullable=False),
    Column("published_at", BigInteger, nullable=False),
    Column("updated_at", BigInteger, nullable=False),
    Column("status_changed_at", BigInteger, nullable=False),
    Column("origin", String),  # The registry that it was copied from.
    Column("is_amended", Boolean, nullable=False),  # Changed here since then.
    Column("words", String, nullable=False),  # Name, title and description, case-folded.
    Column("document", LargeBinary, nullable=False),  # The server.json.
    # Holds all that a listing filters by, so that a search reads no document it does not return.
    Index("registry_listing", "name", "version", "status", "is_latest", "updated_at", "words"),
)

registry_syncs = Table(
    "registry_syncs",
    metadata,
    Column("origin", String, primary_key=True),
    Column("position", LargeBinary, nullable=False),  # JSON.
)

additions = Table(
    "additions",
    metadata,
    Column("kind", String(16), primary_key=True),  # "servers" or "bundles".
    Column("key", sorted_text(64), primary_key=True),
    Column("body", LargeBinary, nullable=False),  # JSON.
)
