"""What each server offered when it last ran, so that it can be listed without being started."""

from collections.abc import Iterable

import sqlalchemy as sa
from msgspec import Struct, structs

from mcpyard.store.database import Database
from mcpyard.store.tables import begin_writing, catalogues

MAX_ROWS = 2000


class CacheKey(Struct, frozen=True):
    """Where one listing is kept."""

    settings: str
    principal: str
    project: str
    with_roots: bool


class StoredCatalogue(Struct):
    cache_key: CacheKey
    listing: bytes
    stored_at: float


class Catalogues:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def nearest(self, wanted: Iterable[CacheKey]) -> list[StoredCatalogue | None]:
        """For each key its own listing or else the same server's, for the same principal."""

        def read(connection: sa.Connection) -> list[StoredCatalogue | None]:
            rows = (connection.execute(_nearest(cache_key)).first() for cache_key in wanted)
            return [StoredCatalogue(CacheKey(*row[:4]), *row[4:]) if row else None for row in rows]

        return await self._database.read(read)

    async def put(self, listings: Iterable[StoredCatalogue]) -> None:
        def write(connection: sa.Connection) -> None:
            begin_writing(connection)
            for stored in listings:
                key = structs.asdict(stored.cache_key)
                connection.execute(catalogues.delete().filter_by(**key))
                row = {"listing": stored.listing, "stored_at": stored.stored_at, **key}
                connection.execute(catalogues.insert().values(row))
            age = catalogues.c.stored_at
            cutoff = sa.select(age).order_by(age.desc()).offset(MAX_ROWS).limit(1)
            connection.execute(catalogues.delete().where(age <= cutoff.scalar_subquery()))

        await self._database.run(write)


def nearest_of(
    cache_key: CacheKey, candidates: Iterable[StoredCatalogue]
) -> StoredCatalogue | None:
    """The choice that `Catalogues.nearest` makes, among listings in memory."""
    return max(
        (
            stored
            for stored in candidates
            if (stored.cache_key.settings, stored.cache_key.principal)
            == (cache_key.settings, cache_key.principal)
        ),
        key=lambda stored: (
            stored.cache_key.with_roots == cache_key.with_roots,
            stored.cache_key.project == cache_key.project,
            stored.stored_at,
        ),
        default=None,
    )


def _nearest(cache_key: CacheKey) -> sa.Executable:
    column = catalogues.c
    matches = (column.with_roots == cache_key.with_roots), (column.project == cache_key.project)
    return (
        catalogues.select()
        .filter_by(settings=cache_key.settings, principal=cache_key.principal)
        .order_by(*(sa.desc(match) for match in matches), column.stored_at.desc())
        .limit(1)
    )
