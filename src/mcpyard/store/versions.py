"""The rows of the registry: one for each version of each entry."""

import sqlalchemy as sa
from msgspec import Struct, structs

from mcpyard.store.tables.registry import registry_syncs, registry_versions

_column = registry_versions.c


class VersionRow(Struct):
    """In the order of the table's columns."""

    name: str
    version: str
    status: str
    status_message: str | None
    is_latest: bool
    published_at: int
    updated_at: int
    status_changed_at: int
    origin: str | None
    is_amended: bool
    words: str
    document: bytes


class VersionFilter(Struct, kw_only=True):
    after: tuple[str, str] | None = None
    in_name: str = ""
    words: list[str] = []
    version: str | None = None
    updated_since: int | None = None
    with_deleted: bool = False


def page(connection: sa.Connection, wanted: VersionFilter, limit: int) -> list[VersionRow]:
    """By name and version, so that a cursor keeps its place whatever is written meanwhile."""
    key = (_column.name, _column.version)
    keys = sa.select(*key).where(*_conditions(wanted)).order_by(*key).limit(limit)
    rows = registry_versions.select().where(sa.tuple_(*key).in_(keys)).order_by(*key)
    return [VersionRow(*row) for row in connection.execute(rows)]


def _conditions(wanted: VersionFilter) -> list[sa.ColumnElement[bool]]:
    words = [wanted.in_name, *wanted.words]  # The name is among them, and they are quicker to test.
    found = [_column.words.contains(word.casefold(), autoescape=True) for word in words if word]
    if wanted.in_name:
        found.append(_column.name.icontains(wanted.in_name, autoescape=True))
    if wanted.after:
        found.append(sa.tuple_(_column.name, _column.version) > wanted.after)
    if wanted.version == "latest":
        found.append(_column.is_latest == sa.true())
    elif wanted.version:
        found.append(_column.version == wanted.version)
    if wanted.updated_since is not None:
        found.append(_column.updated_at > wanted.updated_since)
    if not wanted.with_deleted:
        found.append(_column.status != "deleted")
    return found


def versions_of(connection: sa.Connection, name: str) -> list[VersionRow]:
    """The most recently published comes first."""
    rows = registry_versions.select().filter_by(name=name).order_by(_column.published_at.desc())
    return [VersionRow(*row) for row in connection.execute(rows)]


def insert(connection: sa.Connection, row: VersionRow) -> None:
    connection.execute(registry_versions.insert(), structs.asdict(row))


def update(connection: sa.Connection, row: VersionRow) -> None:
    one = registry_versions.update().filter_by(name=row.name, version=row.version)
    connection.execute(one.values(structs.asdict(row)))


def sync_position(connection: sa.Connection, origin: str) -> bytes | None:
    position: bytes | None = connection.scalar(
        sa.select(registry_syncs.c.position).filter_by(origin=origin)
    )
    return position


def keep_sync_position(connection: sa.Connection, origin: str, position: bytes) -> None:
    connection.execute(registry_syncs.delete().filter_by(origin=origin))
    connection.execute(registry_syncs.insert().values(origin=origin, position=position))
