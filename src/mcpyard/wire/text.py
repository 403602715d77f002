"""Untrusted text: made safe to send, store and show, or read as a length of time."""

import re
from datetime import timedelta

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_SPAN = re.compile(r"([0-9]+(?:\.[0-9]+)?) ?([smhdw])")
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda m: ascii(m[0])[1:-1], text.replace("\r\n", "\n"))


def well_formed(text: str) -> str:
    """Without the lone surrogates that JSON, paths and command lines carry, and UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def span_in(text: str) -> timedelta | None:
    """For 90s, 15m, 1.5h, 30d or 8w. Raises OverflowError."""
    found = _SPAN.fullmatch(text)
    return timedelta(**{_UNITS[found[2]]: float(found[1])}) if found else None
