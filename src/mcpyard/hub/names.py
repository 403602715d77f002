"""The names under which the hub offers tools and prompts."""

import hashlib

from mcpyard.config.model import legal
from mcpyard.wire.methods import SEPARATOR

_DIGEST_LENGTH = 6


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
