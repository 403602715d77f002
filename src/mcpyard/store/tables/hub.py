"""What the hub keeps about its servers and their calls."""

from sqlalchemy import Boolean, Column, Float, LargeBinary, String, Table

from mcpyard.store.tables.base import metadata

catalogues = Table(
    "catalogues",
    metadata,
    Column("settings", String(64), primary_key=True),  # A digest of how the server is launched.
    Column("principal", String, primary_key=True),
    Column("project", String, primary_key=True),
    Column("with_roots", Boolean, primary_key=True),
    Column("listing", LargeBinary, nullable=False),  # JSON.
    Column("stored_at", Float, nullable=False),  # Seconds since the epoch.
)

approvals = Table(
    "approvals",
    metadata,
    Column("id", String(16), primary_key=True),
    Column("fingerprint", String(64), nullable=False, index=True),  # Of the caller and the call.
    Column("status", String(16), nullable=False),
    Column("principal", String, nullable=False),
    Column("request", LargeBinary, nullable=False),  # JSON.
    Column("claimant", String, nullable=False),  # The one attempt, or round, that may use it.
    Column("decided_by", String),
    Column("comment", String),
    Column("asked_at", Float, nullable=False),
    Column("expires_at", Float, nullable=False),
)

definitions = Table(
    "definitions",
    metadata,
    Column("id", String(64), primary_key=True),  # A digest of the server's key and the definition.
    Column("server", String, nullable=False, index=True),
    Column("status", String(16), nullable=False),
    Column("tool", LargeBinary, nullable=False),  # The name, which may hold anything.
    Column("definition", LargeBinary, nullable=False),  # JSON.
    Column("previous", LargeBinary),
    Column("seen_at", Float, nullable=False),
)

keys = Table(
    "keys",
    metadata,
    Column("name", String(32), primary_key=True),
    Column("secret", LargeBinary, nullable=False),
)

replicas = Table(
    "replicas",
    metadata,
    Column("stamp", String(32), primary_key=True),
    Column("url", String, nullable=False),
    Column("seen_at", Float, nullable=False),
)
