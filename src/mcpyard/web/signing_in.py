"""The codes in sign-in links, and the sessions that they are exchanged for.

A link ends up in logs and histories, so what it holds works once and not for long.
"""

import hashlib
import secrets
import time

CODE_SECONDS = 10 * 60
SESSION_SECONDS = 12 * 3600
SESSION_PREFIX = "mcpyi_"
_MAX_KEPT = 64


class SignInCodes:
    """Random secrets that expire. They are kept as digests, so a lookup's timing tells nothing."""

    def __init__(self, seconds: float, prefix: str = "") -> None:
        self._seconds = seconds
        self._prefix = prefix
        self._expiries: dict[bytes, float] = {}

    def issue(self) -> str:
        if len(self._expiries) >= _MAX_KEPT:
            del self._expiries[next(iter(self._expiries))]
        secret = self._prefix + secrets.token_urlsafe(24)
        self._expiries[_digest(secret)] = time.time() + self._seconds
        return secret

    def is_valid(self, secret: str) -> bool:
        return self._expiries.get(_digest(secret), 0) > time.time()

    def take(self, secret: str) -> bool:
        """Whether it was valid. It no longer is."""
        return self._expiries.pop(_digest(secret), 0) > time.time()


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()
