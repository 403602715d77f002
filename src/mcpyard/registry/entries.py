"""The registry's entries, in the shapes of the MCP Registry API."""

import base64
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
import sqlalchemy as sa
from msgspec import Meta, Struct, field

from mcpyard.core.faults import Conflict, Invalid
from mcpyard.registry.document import OFFICIAL_KEY
from mcpyard.registry.history import History
from mcpyard.registry.validation import check_text, checked_document, read_document
from mcpyard.store import versions
from mcpyard.store.clock import begin_writing, last_write, microseconds, moment
from mcpyard.store.database import Database
from mcpyard.store.versions import VersionFilter, VersionRow

MAX_PAGE = 100

Status = Literal["active", "deprecated", "deleted"]
Moment = Annotated[datetime, Meta(tz=True)]
StatusMessage = Annotated[str, Meta(max_length=500)]
_Term = Annotated[str, Meta(max_length=255)]


class EntryStatus(Struct, rename="camel", omit_defaults=True):
    """What the registry says about a version."""

    status: str
    published_at: Moment
    updated_at: Moment
    status_changed_at: Moment
    is_latest: bool
    status_message: str | None = None


class EntryMeta(Struct, omit_defaults=True):
    standing: EntryStatus = field(name=OFFICIAL_KEY)
    origin: str | None = field(default=None, name="mcpyard/origin")


class RegistryEntry(Struct):
    """One version: its server.json, and its standing."""

    server: msgspec.Raw
    meta: EntryMeta = field(name="_meta")


class PageMeta(Struct, rename="camel", omit_defaults=True):
    """Given as `updated_since`, the `asOf` of a first page finds every later change."""

    count: int
    next_cursor: str | None = None
    as_of: Moment | None = None


class EntryPage(Struct):
    servers: list[RegistryEntry]
    metadata: PageMeta


class Visibility(Struct, kw_only=True):
    include_deleted: bool = False


class Query(Visibility, kw_only=True):
    cursor: Annotated[str, Meta(max_length=2048, description="A page's nextCursor.")] = ""
    limit: Annotated[int, Meta(ge=1, description=f"A page has at most {MAX_PAGE}.")] = 30
    search: Annotated[_Term, Meta(description="Part of the name.")] = ""
    text: Annotated[_Term, Meta(description="Words in the name, title or description.")] = ""
    version: Annotated[_Term, Meta(description="One version, or latest.")] = ""
    updated_since: Moment | None = None


class StatusChange(Struct, rename="camel"):
    status: Status
    status_message: StatusMessage | None = None


class Changed(Struct, rename="camel"):
    """`disabled` has the keys that a deletion took out of the hub."""

    updated_count: int
    servers: list[RegistryEntry]
    disabled: list[str]


class Entries:
    """Each method is one transaction."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def page(self, query: Query) -> EntryPage:
        for name in ("search", "text", "version"):
            check_text(getattr(query, name), name)
        since, limit = query.updated_since, min(query.limit, MAX_PAGE)
        wanted = VersionFilter(
            after=_position(query.cursor) if query.cursor else None,
            in_name=query.search.strip(),
            words=query.text.split(),
            version=query.version,
            updated_since=microseconds(since) if since else None,
            with_deleted=query.include_deleted or since is not None,
        )
        as_of, rows = await self._database.read(
            lambda connection: (
                last_write(connection),
                versions.page(connection, wanted, limit + 1),
            )
        )
        cursor = _cursor(rows[limit - 1]) if rows[limit:] else None
        entries = [_entry(row) for row in rows[:limit]]
        return EntryPage(entries, PageMeta(len(entries), cursor, moment(as_of)))

    async def history(self, name: str, *, with_deleted: bool = False) -> EntryPage:
        rows = await self._database.read(
            lambda connection: History(connection, name).visible(with_deleted=with_deleted)
        )
        return EntryPage([_entry(row) for row in rows], PageMeta(len(rows)))

    async def get(self, name: str, version: str, *, with_deleted: bool = False) -> RegistryEntry:
        return await self._database.read(
            lambda c: _entry(History(c, name).get(version, with_deleted=with_deleted))
        )

    async def publish(self, data: Any) -> RegistryEntry:
        checked = checked_document(data)

        def write(connection: sa.Connection) -> RegistryEntry:
            history = History(connection, checked.server.name, begin_writing(connection))
            return _entry(history.add(checked))

        return await self._database.run(write)

    async def update(self, data: Any, address: tuple[str, str] | None = None) -> RegistryEntry:
        """Replaces how a version is described. `address` is the name and version it must have."""
        checked = checked_document(data)
        server = checked.server
        for key, expected in zip(("name", "version"), address or (), strict=False):
            if getattr(server, key) != expected:
                raise Invalid(key, "it must be the one in the address.")

        def write(connection: sa.Connection) -> RegistryEntry:
            history = History(connection, server.name, begin_writing(connection))
            row = history.get(server.version)
            if read_document(row.document).substance != server.substance:
                raise Conflict(
                    "A version's packages, remotes and bundle never change. Publish a new version."
                )
            row.is_amended = True
            history.describe(row, checked)
            return _entry(row)

        return await self._database.run(write)

    async def set_status(self, name: str, version: str | None, change: StatusChange) -> Changed:
        """Of every version, if none is named."""
        message = change.status_message or None
        check_text(message or "", "statusMessage")
        if message and change.status == "active":
            raise Invalid("statusMessage", "an active version has none.")

        def write(connection: sa.Connection) -> Changed:
            history = History(connection, name, begin_writing(connection))
            # Deprecating an entry must not bring back a version that was deleted.
            rows = (
                [history.get(version, with_deleted=True)]
                if version
                else history.visible(with_deleted=change.status != "deprecated")
            )
            count = 0
            for row in rows:
                row.is_amended = change.status != "active"
                count += history.set_status(row, change.status, message)
            history.settle()
            return Changed(count, [_entry(row) for row in rows], history.withdrawn)

        return await self._database.run(write)


def _entry(row: VersionRow) -> RegistryEntry:
    times = (moment(t) for t in (row.published_at, row.updated_at, row.status_changed_at))
    published, updated, changed = times
    standing = EntryStatus(
        row.status, published, updated, changed, row.is_latest, row.status_message
    )
    return RegistryEntry(msgspec.Raw(row.document), EntryMeta(standing, row.origin))


def _cursor(row: VersionRow) -> str:
    return base64.urlsafe_b64encode(f"{row.name}@{row.version}".encode()).decode().rstrip("=")


def _position(cursor: str) -> tuple[str, str]:
    try:
        name, version = base64.urlsafe_b64decode(cursor + "==").decode().split("@", 1)
    except ValueError:
        raise Invalid("cursor", "it is not one of ours. List again without it.") from None
    check_text(name + version, "cursor")
    return name, version
