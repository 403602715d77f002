"""The versions of one entry, inside one transaction, and the rules for changing them."""

import sqlalchemy as sa

from mcpyard.core.faults import Conflict, NotFound
from mcpyard.registry.ordering import latest_of
from mcpyard.registry.validation import NAME, Checked
from mcpyard.store import versions
from mcpyard.store.additions import Release, changing_additions
from mcpyard.store.versions import VersionRow

MAX_VERSIONS = 10_000


class History:
    """`now` comes from `begin_writing`, and only a reader leaves it out."""

    def __init__(self, connection: sa.Connection, name: str, now: int = 0) -> None:
        self._connection = connection
        self._now = now
        self.name = name
        self.rows = versions.versions_of(connection, name) if NAME.fullmatch(name) else []
        self.withdrawn: list[str] = []  # The keys that a deletion has taken out of the hub.

    def find(self, version: str) -> VersionRow | None:
        if version == "latest":
            return next((row for row in self.rows if row.is_latest), None)
        return next((row for row in self.rows if row.version == version), None)

    def visible(self, *, with_deleted: bool) -> list[VersionRow]:
        if rows := [row for row in self.rows if with_deleted or row.status != "deleted"]:
            return rows
        if self.rows:
            raise NotFound(f"{self.name} is deleted.")
        hint = "" if "/" in self.name else " A name has a namespace, as in com.example/notes."
        raise NotFound(
            f"The registry has no entry {self.name[:200]!r}.{hint} "
            "`mcpyard registry list` shows them."
        )

    def get(self, version: str, *, with_deleted: bool = False) -> VersionRow:
        rows = self.visible(with_deleted=with_deleted)
        row = self.find(version) or (rows[0] if version == "latest" else None)
        if row is None:
            known = ", ".join(row.version for row in rows[:5])
            raise NotFound(f"{self.name} has no version {version[:255]!r}. Its newest: {known}.")
        if row.status == "deleted" and not with_deleted:
            raise NotFound(f"{self.name}@{version} is deleted.")
        return row

    def add(
        self, checked: Checked, origin: str | None = None, published_at: int | None = None
    ) -> VersionRow:
        version, now = checked.server.version, self._now
        if self.find(version):
            raise Conflict(
                f"{self.name}@{version} is already published, and a version never changes or "
                "comes back. Publish a new version."
            )
        if len(self.rows) >= MAX_VERSIONS:
            raise Conflict(f"{self.name} has {MAX_VERSIONS:,} versions, which is the limit.")
        row = VersionRow(
            name=self.name,
            version=version,
            status="active",
            status_message=None,
            is_latest=False,
            published_at=published_at or now,
            updated_at=now,
            status_changed_at=now,
            origin=origin,
            is_amended=False,
            words=_words(checked),
            document=checked.document,
        )
        self.rows.insert(0, row)
        row.is_latest = latest_of(self.rows) is row
        versions.insert(self._connection, row)
        self.settle()
        return row

    def describe(self, row: VersionRow, checked: Checked) -> bool:
        if row.document == checked.document:
            return False
        row.document, row.words = checked.document, _words(checked)
        self._save(row)
        return True

    def set_status(self, row: VersionRow, status: str, message: str | None) -> bool:
        """`settle` must follow."""
        if (row.status, row.status_message) == (status, message):
            return False
        row.status, row.status_message, row.status_changed_at = status, message, self._now
        self._save(row)
        if status == "deleted":
            with changing_additions(self._connection) as additions:
                self.withdrawn += additions.withdraw(Release(row.name, row.version))
        return True

    def settle(self) -> None:
        """Moves the mark of the latest version to where it now belongs."""
        latest = latest_of(self.rows)
        for row in self.rows:
            if row.is_latest != (row is latest):
                row.is_latest = row is latest
                self._save(row)

    def _save(self, row: VersionRow) -> None:
        row.updated_at = self._now
        versions.update(self._connection, row)


def _words(checked: Checked) -> str:
    server = checked.server
    return f"{server.name} {server.title or ''} {server.description}".casefold()
