"""What each server offered when it last ran, so that it can be listed without being started."""

import time
from collections.abc import Iterable, Mapping

import sqlalchemy as sa
from msgspec import Struct, structs

from mcpyard.store.clock import begin_writing
from mcpyard.store.database import Database
from mcpyard.store.tables.hub import catalogues

MAX_ROWS = 2000


class Shelf(Struct, frozen=True):
    """Where one listing is kept."""

    settings: str
    principal: str
    project: str
    with_roots: bool


class Stored(Struct):
    shelf: Shelf
    listing: bytes
    stored_at: float


class Catalogues:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def nearest(self, wanted: Iterable[Shelf]) -> list[Stored | None]:
        """For each shelf its own listing or else the same server's, for the same principal."""

        def read(connection: sa.Connection) -> list[Stored | None]:
            rows = (connection.execute(_nearest(shelf)).first() for shelf in wanted)
            return [Stored(Shelf(*row[:4]), *row[4:]) if row else None for row in rows]

        return await self._database.read(read)

    async def put(self, listings: Mapping[Shelf, bytes]) -> None:
        def write(connection: sa.Connection) -> None:
            begin_writing(connection)
            for shelf, listing in listings.items():
                key = structs.asdict(shelf)
                connection.execute(catalogues.delete().filter_by(**key))
                connection.execute(
                    catalogues.insert().values(listing=listing, stored_at=time.time(), **key)
                )
            age = catalogues.c.stored_at
            cutoff = sa.select(age).order_by(age.desc()).offset(MAX_ROWS).limit(1)
            connection.execute(catalogues.delete().where(age <= cutoff.scalar_subquery()))

        await self._database.run(write)


def nearest_of(shelf: Shelf, candidates: Iterable[Stored]) -> Stored | None:
    """The choice that `Catalogues.nearest` makes, among listings in memory."""
    return max(
        (
            stored
            for stored in candidates
            if (stored.shelf.settings, stored.shelf.principal) == (shelf.settings, shelf.principal)
        ),
        key=lambda stored: (
            stored.shelf.with_roots == shelf.with_roots,
            stored.shelf.project == shelf.project,
            stored.stored_at,
        ),
        default=None,
    )


def _nearest(shelf: Shelf) -> sa.Executable:
    column = catalogues.c
    likeness = (column.with_roots == shelf.with_roots), (column.project == shelf.project)
    return (
        catalogues.select()
        .filter_by(settings=shelf.settings, principal=shelf.principal)
        .order_by(*(sa.desc(alike) for alike in likeness), column.stored_at.desc())
        .limit(1)
    )
