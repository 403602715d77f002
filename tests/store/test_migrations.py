"""Migrations build the tables that the code uses, and bring an older database up to date."""

import asyncio
import shutil

import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext

from mcpyard.config.home import Home
from mcpyard.store import database as store
from mcpyard.store.database import MIGRATIONS, Database
from mcpyard.store.tables import begin_writing, metadata

LATER = """
import sqlalchemy as sa
from alembic import op

revision, down_revision = "9000", "{head}"

def upgrade():
    op.add_column("clock", sa.Column("later", sa.Integer, server_default="7"))
"""


def differences(connection):
    return compare_metadata(MigrationContext.configure(connection), metadata)


def test_migrations_build_what_a_new_database_is_given(each_database, home):
    home.mkdir()
    engine = sa.create_engine(Database(Home.find()).url)
    with engine.begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS))
        command.upgrade(config, "head")
    engine.dispose()

    assert Database.once(Home.find(), differences) == []
    assert Database.once(Home.find(), begin_writing) > 0


async def test_hubs_of_a_later_version_that_start_together_migrate_once(
    each_database, home, tmp_path, monkeypatch
):
    written = Database.once(Home.find(), begin_writing)
    later = shutil.copytree(MIGRATIONS, tmp_path / "migrations")
    head = max(later.glob("versions/v*.py")).name[1:5]
    (later / "versions/v9000_later.py").write_text(LATER.format(head=head))
    monkeypatch.setattr(store, "MIGRATIONS", later)
    hubs = [Database(Home.find()) for _ in range(4)]

    def read(connection):
        return tuple(connection.execute(sa.text("SELECT written_at, later FROM clock")).one())

    assert await asyncio.gather(*(hub.run(read) for hub in hubs)) == 4 * [(written, 7)]
    for hub in hubs:
        await hub.close()


def test_the_index_of_strangers_leaves_out_other_records(each_database, home):
    def condition(connection):
        (index,) = sa.inspect(connection).get_indexes("audit_records")
        return str(index["dialect_options"][f"{connection.dialect.name}_where"])

    assert "principal" in Database.once(Home.find(), condition)
