"""Store the registry, the servers enabled from it, and bundles."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "registry_versions",
        sa.Column("name", sa.String(200), primary_key=True),
        sa.Column("version", sa.String(255), primary_key=True),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("status_message", sa.String),
        sa.Column("is_latest", sa.Boolean, nullable=False),
        sa.Column("published_at", sa.BigInteger, nullable=False),
        sa.Column("updated_at", sa.BigInteger, nullable=False),
        sa.Column("status_changed_at", sa.BigInteger, nullable=False),
        sa.Column("origin", sa.String),
        sa.Column("is_amended", sa.Boolean, nullable=False),
        sa.Column("words", sa.String, nullable=False),
        sa.Column("document", sa.LargeBinary, nullable=False),
    )
    op.create_index(
        "registry_listing",
        "registry_versions",
        ["name", "version", "status", "is_latest", "updated_at", "words"],
    )
    op.create_table(
        "registry_syncs",
        sa.Column("origin", sa.String, primary_key=True),
        sa.Column("position", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "additions",
        sa.Column("kind", sa.String(16), primary_key=True),
        sa.Column("key", sa.String(64), primary_key=True),
        sa.Column("body", sa.LargeBinary, nullable=False),
    )
    clock = op.create_table(
        "clock",
        sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("written_at", sa.BigInteger, nullable=False),
        sa.Column("additions_revision", sa.BigInteger, nullable=False),
    )
    op.bulk_insert(clock, [{"id": 1, "written_at": 0, "additions_revision": 0}])
