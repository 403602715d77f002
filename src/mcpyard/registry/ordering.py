"""Which version of an entry is the latest."""

import re

from mcpyard.store.versions import VersionRow

_SEMANTIC = re.compile(r"v?([0-9]+)\.([0-9]+)\.([0-9]+)(?:-([0-9A-Za-z.-]+))?(?:\+[0-9A-Za-z.-]+)?")


def latest_of(rows: list[VersionRow]) -> VersionRow | None:
    """The highest semantic version that is not deleted or, with none, the last one published."""
    living = (row for row in rows if row.status != "deleted")
    return max(living, key=lambda row: (_precedence(row.version), row.published_at), default=None)


def _precedence(version: str) -> tuple[object, ...]:
    match = _SEMANTIC.fullmatch(version)
    if not match:
        return ()
    *numbers, suffix = match.groups()
    parts = [(0, int(p), "") if p.isdigit() else (1, 0, p) for p in (suffix or "").split(".")]
    return *map(int, numbers), suffix is None, parts
