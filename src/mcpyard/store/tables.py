"""The tables as they are now. Every change to them needs a migration."""

from sqlalchemy import Boolean, Column, Float, LargeBinary, MetaData, String, Table

metadata = MetaData()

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
