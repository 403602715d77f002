"""The definitions that each server's tools have had, and which of them are accepted."""

import difflib
import hashlib
import time
from collections import Counter
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from mcpyard.core.faults import NotFound
from mcpyard.core.showing import shown_json
from mcpyard.store.changes import announce
from mcpyard.store.clock import begin_writing
from mcpyard.store.tables.hub import definitions
from mcpyard.wire.fields import encode_sorted

DEFINITIONS = "definitions"  # The topic of changes.
ID_LENGTH = 24  # Too long for a server to find two definitions that share one.
_VERSIONS_KEPT = 10  # Of each tool, for each status.
_MAX_ROWS = 20_000  # For each server.
_MAX_DIFFED_LINES = 2000

Status = Literal["first", "recorded", "withheld", "accepted"]
_column = definitions.c


class Change(Struct, rename="camel"):
    id: str
    server: str
    tool: str
    status: Status
    seen_at: datetime
    diff: str  # Unified, from the definition that was in force; of a new tool, from nothing.


def canonical(definition: Any) -> bytes:
    return encode_sorted(msgspec.json.decode(definition))


def digest_of(server: str, definition: bytes) -> str:
    return hashlib.sha256(server.encode() + b"\0" + definition).hexdigest()[:ID_LENGTH]


def review(
    connection: sa.Connection, server: str, tools: dict[str, tuple[str, bytes]], *, pinned: bool
) -> list[Change]:
    """`tools` has each name and definition by its digest. A server's first list is trusted."""
    begin_writing(connection)
    brief = sa.select(_column.id, _column.tool, _column.status, _column.seen_at).filter_by(
        server=server
    )
    known = connection.execute(brief.order_by(_column.seen_at)).all()
    if not pinned:  # What was withheld is in use now, and stays so if it is pinned again.
        for row in known:
            if row.status == "withheld" and row.id in tools:
                connection.execute(
                    definitions.update().filter_by(id=row.id).values(status="recorded")
                )
    status = "first" if not known else "withheld" if pinned else "recorded"
    in_force = {row.tool: row.id for row in known if row.status != "withheld"}
    ids, now, rows = {row.id for row in known}, time.time(), []
    for digest, (name, definition) in tools.items():
        if digest not in ids:
            earlier = in_force.get(name.encode())
            previous = earlier and connection.scalar(
                sa.select(_column.definition).filter_by(id=earlier)
            )
            row_values = {"id": digest, "server": server, "tool": name.encode(), "seen_at": now}
            rows.append(
                row_values | {"status": status, "definition": definition, "previous": previous}
            )
    if not rows:
        return []
    connection.execute(definitions.insert(), rows)
    _prune(connection, [row for row in known if row.id not in tools], _MAX_ROWS - len(tools))
    announce(connection, DEFINITIONS)
    fresh = definitions.select().filter_by(server=server, seen_at=now)
    return [] if status == "first" else list(map(_read, connection.execute(fresh.limit(1000))))


def _prune(connection: sa.Connection, past: list[sa.Row[Any]], room: int) -> None:
    """Withheld versions are counted apart, so that a flood of them drops none that is accepted."""
    counts: Counter[tuple[bytes, bool]] = Counter()
    for row in sorted(past, key=lambda row: (row.status == "withheld", -row.seen_at)):
        kind = row.tool, row.status == "withheld"
        counts[kind] += 1
        if counts[kind] >= _VERSIONS_KEPT or room <= 0:
            connection.execute(definitions.delete().filter_by(id=row.id))
        else:
            room -= 1


def trusted(connection: sa.Connection, servers: list[str]) -> set[str]:
    query = sa.select(_column.id).where(_column.server.in_(servers), _column.status != "withheld")
    return set(connection.scalars(query))


def changes(connection: sa.Connection, limit: int, *, only_withheld: bool) -> list[Change]:
    """The newest first."""
    wanted = _column.status == "withheld" if only_withheld else _column.status != "first"
    query = definitions.select().where(wanted).order_by(_column.seen_at.desc(), _column.tool)
    return list(map(_read, connection.execute(query.limit(limit))))


def accept(connection: sa.Connection, change_id: str) -> Change:
    begin_writing(connection)
    change = definitions.update().filter_by(id=change_id, status="withheld")
    accepting = change.values(status="accepted").returning(definitions)
    row = connection.execute(accepting).first() if change_id.isalnum() else None
    if row is None:
        raise NotFound(f"No definition is withheld under {change_id[:40]!r}.")
    announce(connection, DEFINITIONS)
    return _read(row)


def _read(row: sa.Row[Any]) -> Change:
    before, after = _lines(row.previous), _lines(row.definition)
    if len(before) + len(after) > _MAX_DIFFED_LINES:  # Matching them up takes quadratic time.
        lines = [*(f"-{line}" for line in before), *(f"+{line}" for line in after)]
    else:
        lines = list(difflib.unified_diff(before, after, lineterm=""))[2:]
    seen_at = datetime.fromtimestamp(row.seen_at, UTC)
    return Change(row.id, row.server, row.tool.decode(), row.status, seen_at, "\n".join(lines))


def _lines(definition: bytes | None) -> list[str]:
    return shown_json(definition).split("\n") if definition else []
