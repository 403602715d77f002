"""Store what each server offers."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "catalogues",
        sa.Column("settings", sa.String(64), primary_key=True),
        sa.Column("principal", sa.String, primary_key=True),
        sa.Column("project", sa.String, primary_key=True),
        sa.Column("with_roots", sa.Boolean, primary_key=True),
        sa.Column("listing", sa.LargeBinary, nullable=False),
        sa.Column("stored_at", sa.Float, nullable=False),
    )
