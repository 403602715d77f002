"""The mark on an id that only the replica which made it can honour."""

import os
import re

_MARK = "hub-"
_REPLICA_ID = re.compile(rf"{_MARK}[0-9a-f]{{12}}-".encode())


def new_replica_id() -> str:
    return f"{_MARK}{os.urandom(6).hex()}-"


def replica_id_in(data: bytes) -> str | None:
    found = _REPLICA_ID.search(data)
    return found[0].decode() if found else None


def without_replica_id(text: str) -> str:
    found = _REPLICA_ID.match(text.encode())
    return text[found.end() :] if found else text
