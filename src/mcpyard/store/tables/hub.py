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
