"""The mark on an id that only the replica which made it can honour."""

import os
import re

_MARK = "hub-"
_STAMP = re.compile(rf"{_MARK}[0-9a-f]{{12}}-".encode())


def new_stamp() -> str:
    return f"{_MARK}{os.urandom(6).hex()}-"


def stamp_in(data: bytes) -> str | None:
    found = _STAMP.search(data)
    return found[0].decode() if found else None


def unstamped(text: str) -> str:
    found = _STAMP.match(text.encode())
    return text[found.end() :] if found else text
