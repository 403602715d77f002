"""A length of time as people type it."""

import re
from datetime import timedelta

_SPAN = re.compile(r"([0-9]+(?:\.[0-9]+)?) ?([smhdw])")
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def span_in(text: str) -> timedelta | None:
    """For 90s, 15m, 1.5h, 30d or 8w. Raises OverflowError."""
    found = _SPAN.fullmatch(text)
    return timedelta(**{_UNITS[found[2]]: float(found[1])}) if found else None
