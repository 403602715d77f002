"""An issuer's public keys: finding them, and following their rotation."""

import asyncio
import logging
import math
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import msgspec
from joserfc.errors import JoseError, SecurityWarning
from joserfc.jwk import JWKRegistry, Key

from mcpyard.auth.issuers import metadata_places
from mcpyard.core.background import Background
from mcpyard.transport.http.asgi import HttpError
from mcpyard.transport.http.fence import SsrfGuard
from mcpyard.wire.errors import MCPError

log = logging.getLogger("mcpyard")

FRESH_SECONDS = 300.0
USABLE_SECONDS = 3600.0  # For how long old keys serve while the issuer cannot be reached.
GAP_SECONDS = 5.0  # Between fetches that tokens cause, since anyone can send one.
_MAX_KEYS = 100
_UNAVAILABLE = "The identity provider's keys cannot be fetched. The server's log says why."


class IssuerKeys:
    def __init__(self, issuer: str, url: str | None, on_change: Callable[[], None]) -> None:
        self.keys: dict[str, Key] = {}  # By name and thumbprint.
        self._issuer = issuer
        self._url = url
        self._on_change = on_change
        self._fetched_at = self._next_try = -math.inf
        self._fetching: asyncio.Task[None] | None = None
        self._fault: str | None = None
        self._background = Background()

    async def be_current(self) -> None:
        """Only keys that are too old to use hold a request up."""
        age = time.monotonic() - self._fetched_at
        if age > USABLE_SECONDS:
            await self._fetched()
            if time.monotonic() - self._fetched_at > USABLE_SECONDS:
                raise HttpError(503, _UNAVAILABLE, headers=[(b"retry-after", b"5")])
        elif age > FRESH_SECONDS:
            self._start_fetching()

    async def look_again(self) -> None:
        """For a token that none of the keys fits, which may be the first of a new one."""
        await self._fetched()
        self._next_try = max(self._next_try, self._fetched_at + GAP_SECONDS)

    async def _fetched(self) -> None:
        if fetching := self._start_fetching():
            await asyncio.wait([fetching])

    def _start_fetching(self) -> asyncio.Task[None] | None:
        if self._fetching is None and time.monotonic() >= self._next_try:
            self._fetching = self._background.spawn(self._fetch())
        return self._fetching

    async def _fetch(self) -> None:
        try:
            ssrf_guard = SsrfGuard(self._url or self._issuer)
            keys = _usable(
                await _document(ssrf_guard, self._url or await self._discover(ssrf_guard))
            )
        except MCPError as error:
            self._next_try = time.monotonic() + GAP_SECONDS
            if error.message != self._fault:
                log.error("The keys of %s cannot be fetched. %s", self._issuer, error.message)
            self._fault = error.message
        else:
            self.keys, self._fetched_at, self._fault = keys, time.monotonic(), None
            self._on_change()
        finally:
            self._fetching = None

    async def _discover(self, ssrf_guard: SsrfGuard) -> str:
        url = urlsplit(self._issuer)
        fault = 'It publishes no metadata with a "jwks_uri". Give the address of its keys.'
        for place in metadata_places(f"{url.scheme}://{url.netloc}", url.path.rstrip("/")):
            metadata = await _document(ssrf_guard, place)
            if isinstance(found := metadata.get("jwks_uri"), str):
                if metadata.get("issuer") == self._issuer:
                    return found
                named = str(metadata.get("issuer"))[:200]
                fault = f"Its metadata names the issuer {named!r}. Write it exactly so."
        raise MCPError(fault)


async def _document(ssrf_guard: SsrfGuard, url: str) -> dict[str, Any]:
    """Empty unless the answer is a JSON object."""
    fetched = await ssrf_guard.get(url)
    with suppress(ValueError, RecursionError):
        if fetched.status == 200:
            return msgspec.json.decode(fetched.body, type=dict[str, Any])
    return {}


def _usable(document: dict[str, Any]) -> dict[str, Key]:
    """A key that is weak, secret or of a kind that we do not know must not spoil the others."""
    listed = document.get("keys")
    if not isinstance(listed, list):
        raise MCPError("The address of its keys does not give a JSON Web Key Set.")
    keys = {}
    for data in listed[:_MAX_KEYS]:
        with warnings.catch_warnings(), suppress(JoseError, SecurityWarning, *_MISSHAPEN):
            warnings.simplefilter("error", SecurityWarning)
            if data["kty"] != "oct" and "d" not in data and data.get("use", "sig") == "sig":
                key = JWKRegistry.import_key(data)
                keys[f"{key.kid} {key.thumbprint()}"] = key
    return keys


_MISSHAPEN = (ValueError, TypeError, KeyError)
