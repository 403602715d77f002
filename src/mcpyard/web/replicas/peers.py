"""Knowing the other replicas, and whether each is still there."""

import asyncio
import hmac
import logging
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cached_property, partial
from urllib.parse import urlsplit

import aiohttp

from mcpyard.core.background import Background
from mcpyard.hub.dispatcher import Dispatcher
from mcpyard.store import replicas
from mcpyard.store.database import StoreError
from mcpyard.store.replicas import RENEWAL_SECONDS, REPLICAS
from mcpyard.transport.http.asgi import Headers, Request

log = logging.getLogger("mcpyard")

CHECK_SECONDS = 2.0
_PATIENCE_SECONDS = 5.0  # A replica that is silent for this long counts as gone.
_RETRY_SECONDS = 1.0
_CHALLENGE, _PROOF = "mcpyard-challenge", "mcpyard-proof"


class Peer:
    def __init__(self, url: str) -> None:
        self.url = url
        self.check: asyncio.Task[bool] | None = None
        self.checked_at = 0.0


class Peers:
    def __init__(self, hub: Dispatcher) -> None:
        self._hub = hub
        self._peers: dict[str, Peer] = {}
        self._background = Background()
        hub.changes.on(REPLICAS, self._load)

    @cached_property
    def http(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=_PATIENCE_SECONDS),
            auto_decompress=False,
        )

    @asynccontextmanager
    async def joined(self, url: str) -> AsyncIterator[None]:
        """The hub may start while the database is away or locked, and enlists when it can."""
        first = self._background.spawn(self._enlist(url))
        self._background.spawn(self._stay(url, first))
        await asyncio.wait([first], timeout=_RETRY_SECONDS)
        try:
            yield
        finally:
            await self._background.close()
            with suppress(StoreError):
                await self._hub.database.run(
                    partial(replicas.leave, replica_id=self._hub.replica_id)
                )
            await self.http.close()

    async def _stay(self, url: str, first: asyncio.Task[float]) -> None:
        pause = await first
        while True:
            await asyncio.sleep(pause)
            pause = await self._enlist(url)

    async def _enlist(self, url: str) -> float:
        database, parts = self._hub.database, urlsplit(url)
        try:
            if parts.hostname in ("0.0.0.0", "::"):  # noqa: S104
                host = await database.read(replicas.own_address) or "127.0.0.1"
                url = f"{parts.scheme}://{f'[{host}]' if ':' in host else host}:{parts.port}"
            await database.run(partial(replicas.enlist, replica_id=self._hub.replica_id, url=url))
        except StoreError:
            return _RETRY_SECONDS
        return RENEWAL_SECONDS

    async def _load(self) -> None:
        found = await self._hub.database.read(replicas.addresses)
        self._peers = {
            replica_id: self._peers.get(replica_id) or Peer(url)
            for replica_id, url in found.items()
        }

    def find(self, replica_id: str | None) -> Peer | None:
        return (
            None
            if replica_id is None or replica_id == self._hub.replica_id
            else self._peers.get(replica_id)
        )

    async def is_there(self, replica_id: str, peer: Peer) -> bool:
        """A caller's token goes only to an address that has just proved to be that replica's."""
        if peer.check is None or (
            peer.check.done() and time.monotonic() - peer.checked_at > CHECK_SECONDS
        ):
            was_there = peer.check is None or peer.check.result()
            peer.check = self._background.spawn(self._challenge(replica_id, peer, was_there))
        return await asyncio.shield(peer.check)

    async def _challenge(self, replica_id: str, peer: Peer, was_there: bool) -> bool:
        nonce, reason = os.urandom(16).hex(), "something else answers there"
        try:
            async with (
                asyncio.timeout(_PATIENCE_SECONDS),
                self.http.get(
                    f"{peer.url}/healthz",
                    headers={_CHALLENGE: nonce, "Host": "localhost"},
                    allow_redirects=False,
                ) as response,
            ):
                proof = response.headers.get(_PROOF, "").encode(errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            proof, reason = b"", str(error) or "it does not answer"
        peer.checked_at = time.monotonic()
        is_there = hmac.compare_digest(proof, self._proof(replica_id, nonce))
        if was_there and not is_there:
            log.warning(
                "The replica at %s cannot be reached (%s), so its clients must start again. If it "
                "is running, give it --advertise.",
                peer.url,
                reason,
            )
        return is_there

    def _proof(self, replica_id: str, nonce: str) -> bytes:
        return self._hub.sealer.tag(ascii((replica_id, nonce))).encode()

    def proof_for(self, request: Request) -> Headers:
        """What to add to the reply of `/healthz`."""
        nonce = request.headers.get(_CHALLENGE)
        return [(_PROOF.encode(), self._proof(self._hub.replica_id, nonce))] if nonce else []
