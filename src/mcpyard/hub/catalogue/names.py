"""The names under which the hub offers tools, prompts and resources."""

import hashlib
import re

from mcpyard.config.model import default_prefix, legal
from mcpyard.wire.methods import SEPARATOR

_DIGEST_LENGTH = 6
_SCHEME = re.compile(r"(?:[A-Za-z][A-Za-z0-9+.-]*:(?://)?)?")


def public_name(prefix: str, name: str, limit: int) -> str:
    """`PREFIX__NAME` if that is legal and short enough, and otherwise mended and given a digest.

    It depends on nothing but its arguments, so no other server or tool can change it.
    """
    head = prefix + SEPARATOR if prefix else ""
    if name and legal(name) == name and len(head + name) <= limit:
        return head + name
    digest = hashlib.sha256((head + name).encode()).hexdigest()[:_DIGEST_LENGTH]
    room = limit - _DIGEST_LENGTH - 1
    if prefix:
        # The tool's own name tells a model more than the server's, so the prefix gives way first.
        keep = max(room - len(SEPARATOR) - len(name), room // 4)
        head = prefix[:keep] + SEPARATOR
    return f"{(head + legal(name))[:room]}_{digest}"


def scheme_of(uri: str) -> str:
    """With its `:` and any `//`."""
    scheme = _SCHEME.match(uri)
    assert scheme is not None
    return scheme[0]


def qualified(uri: str, marker: str) -> str:
    return (scheme := scheme_of(uri)) + marker + uri.removeprefix(scheme)


def markers_for(keys: list[str]) -> dict[str, str]:
    """Lower case, since clients fold the case of what looks like a host name."""
    markers: dict[str, str] = {}
    for key in keys:
        label = default_prefix(key).lower().replace(SEPARATOR, "-")
        while label + SEPARATOR in markers.values():
            label += "-"
        markers[key] = label + SEPARATOR
    return markers
