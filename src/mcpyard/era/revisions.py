"""The table of revisions. Code asks a revision what it has, and never compares dates."""

from msgspec import Struct
from msgspec.structs import replace


class Revision(Struct, frozen=True):
    name: str
    stateless: bool = False  # No handshake, session or pushed requests.
    batches: bool = False
    audio: bool = False
    resource_links: bool = False
    structured_objects: bool = False  # `structuredContent`, if it is an object.
    forms: bool = False
    rich_questions: bool = False  # URL elicitation, multiple choice, tools in sampling.
    primed_streams: bool = False  # Clients accept an empty event that only carries an id.


_BASE = Revision("2024-11-05")
_MARCH = replace(_BASE, name="2025-03-26", batches=True, audio=True)
_JUNE = replace(
    _MARCH,
    name="2025-06-18",
    batches=False,
    resource_links=True,
    structured_objects=True,
    forms=True,
)
NEWEST_WITH_SESSIONS = replace(_JUNE, name="2025-11-25", rich_questions=True, primed_streams=True)
NEWEST = replace(NEWEST_WITH_SESSIONS, name="2026-07-28", stateless=True, primed_streams=False)

REVISIONS = {r.name: r for r in (NEWEST, NEWEST_WITH_SESSIONS, _JUNE, _MARCH, _BASE)}
STATELESS = {name: r for name, r in REVISIONS.items() if r.stateless}
WITH_SESSIONS = {name: r for name, r in REVISIONS.items() if not r.stateless}
