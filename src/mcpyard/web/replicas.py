"""Knowing the other replicas, and passing a request to the one that holds its state.

If that replica is gone, the request is served here, which gives the answer that an expired session
or state gets, and the client starts again.
"""

import asyncio
import hmac
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, MutableMapping
from contextlib import asynccontextmanager, suppress
from functools import cached_property, partial
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec
from yarl import URL

from mcpyard.core.background import Background
from mcpyard.core.call import Identity
from mcpyard.core.sealing import replica_id_in
from mcpyard.era.inbound.service import Service
from mcpyard.era.revisions import SESSION_HEADER
from mcpyard.hub.dispatcher import Dispatcher
from mcpyard.store.changes import RENEWAL_SECONDS, REPLICAS, addresses, enlist, leave, own_address
from mcpyard.store.database import StoreError
from mcpyard.transport.http.asgi import Headers, HttpError, Request
from mcpyard.transport.http.endpoint import Endpoint
from mcpyard.wire.errors import MCPError
from mcpyard.wire.framing import frame
from mcpyard.wire.jsonrpc import Message, decode

log = logging.getLogger("mcpyard")

CHECK_SECONDS = 2.0
_TIMEOUT_SECONDS = 5.0  # A replica that is silent for this long counts as gone.
_RETRY_SECONDS = 1.0
_CHALLENGE, _PROOF = "mcpyard-challenge", "mcpyard-proof"
_RELAYED = "mcpyard-relayed"
_HOP_BY_HOP = frozenset(
    {"connection", "content-length", "expect", "keep-alive", "te", "transfer-encoding", "upgrade"}
)
_LOST = "The replica that had this request is gone. A call may or may not have had its effect."


class Peer(msgspec.Struct):
    replica_id: str
    url: str
    check: asyncio.Task[bool] | None = None
    checked_at: float = 0.0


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
            timeout=aiohttp.ClientTimeout(sock_connect=_TIMEOUT_SECONDS),
            auto_decompress=False,
        )

    @asynccontextmanager
    async def joined(self, url: str) -> AsyncIterator[None]:
        """The hub may start while the database is away or locked, and enlists when it can."""
        first = self._background.spawn(self._enlist(url))
        self._background.spawn(self._keep_enlisted(url, first))
        await asyncio.wait([first], timeout=_RETRY_SECONDS)
        try:
            yield
        finally:
            await self._background.close()
            with suppress(StoreError):
                await self._hub.database.run(partial(leave, replica_id=self._hub.replica_id))
            await self.http.close()

    async def _keep_enlisted(self, url: str, first: asyncio.Task[float]) -> None:
        pause = await first
        while True:
            await asyncio.sleep(pause)
            pause = await self._enlist(url)

    async def _enlist(self, url: str) -> float:
        database, parts = self._hub.database, urlsplit(url)
        try:
            if parts.hostname in ("0.0.0.0", "::"):  # noqa: S104
                host = await database.read(own_address) or "127.0.0.1"
                url = f"{parts.scheme}://{f'[{host}]' if ':' in host else host}:{parts.port}"
            await database.run(partial(enlist, replica_id=self._hub.replica_id, url=url))
        except StoreError:
            return _RETRY_SECONDS
        return RENEWAL_SECONDS

    async def _load(self) -> None:
        found = await self._hub.database.read(addresses)
        self._peers = {
            replica_id: self._peers.get(replica_id) or Peer(replica_id, url)
            for replica_id, url in found.items()
            if replica_id != self._hub.replica_id
        }

    def find(self, replica_id: str | None) -> Peer | None:
        return self._peers.get(replica_id) if replica_id else None

    async def is_there(self, peer: Peer) -> bool:
        """A caller's token goes only to an address that has just proved to be that replica's."""
        if peer.check is None or (
            peer.check.done() and time.monotonic() - peer.checked_at > CHECK_SECONDS
        ):
            was_there = peer.check is None or peer.check.result()
            peer.check = self._background.spawn(self._challenge(peer, was_there))
        return await asyncio.shield(peer.check)

    async def _challenge(self, peer: Peer, was_there: bool) -> bool:
        nonce, reason = os.urandom(16).hex(), "something else answers there"
        try:
            async with (
                asyncio.timeout(_TIMEOUT_SECONDS),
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
        is_there = hmac.compare_digest(proof, self._proof(peer.replica_id, nonce))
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


class _Continuing(msgspec.Struct, rename="camel"):
    request_state: str | None = None


class _Envelope(msgspec.Struct):
    params: _Continuing | None = None


def _holder_of(body: bytes) -> str | None:
    """The state counts first, since the arguments may quote any id."""
    replica_id = replica_id_in(body)
    if replica_id:
        with suppress(ValueError, RecursionError):
            params = msgspec.json.decode(body, type=_Envelope).params
            if params and params.request_state:
                return replica_id_in(params.request_state.encode())
    return replica_id


class RelayingEndpoint(Endpoint):
    def __init__(
        self,
        service: Service,
        session_timeout: Callable[[], float],
        admit_session: Callable[[], None],
        peers: Peers,
    ) -> None:
        super().__init__(service, session_timeout, admit_session)
        self._peers = peers
        self._relays: dict[asyncio.Task[None], bool] = {}  # Whether each is an endless stream.

    async def streamable(self, request: Request, identity: Identity) -> None:
        session = request.headers.get(SESSION_HEADER, "").encode()
        if not await self._relayed(request, identity, session):
            await super().streamable(request, identity)

    async def legacy_sse(self, request: Request, identity: Identity) -> None:
        if not await self._relayed(request, identity, request.scope["query_string"]):
            await super().legacy_sse(request, identity)

    async def drain(self, seconds: float) -> None:
        for task, is_endless in self._relays.items():
            if is_endless:
                task.cancel()
        relaying = [asyncio.wait(list(self._relays), timeout=seconds)] if self._relays else []
        await asyncio.gather(super().drain(seconds), *relaying)
        for task in self._relays:
            task.cancel()

    async def _relayed(self, request: Request, identity: Identity, session: bytes) -> bool:
        if _RELAYED in request.headers:
            return False
        receive = request.receive
        body = await _peek(request) if request.scope["method"] == "POST" else b""
        peer = self._peers.find(replica_id_in(session) if session else _holder_of(body))
        if peer is None or not await self._peers.is_there(peer):
            return False
        relayed = _RelayedRequest(request, identity, body)
        work = asyncio.create_task(relayed.run(self._peers.http, peer))
        gone = asyncio.create_task(Request(request.scope, receive, request.send).disconnected())
        self._relays[work] = request.scope["method"] == "GET"
        try:
            while True:
                done, _ = await asyncio.wait(
                    [work, gone], timeout=CHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                if done or not await self._peers.is_there(peer):
                    break
        finally:
            del self._relays[work]
            work.cancel()
            gone.cancel()
            await asyncio.wait([work, gone])
        failure = None if work.cancelled() else work.exception()
        if failure:
            peer.checked_at = 0.0
            if isinstance(failure, aiohttp.ClientConnectorError):
                return False  # Nothing was sent.
            if not isinstance(failure, aiohttp.ClientError):
                raise failure
        await relayed.finish()
        return True


async def _peek(request: Request) -> bytes:
    """Read the body, and leave it to be read again."""
    body, receive = await request.json_body(), request.receive
    unread = [{"type": "http.request", "body": body}]

    async def again() -> MutableMapping[str, Any]:
        return unread.pop() if unread else await receive()

    request.receive = again
    return body


class _RelayedRequest:
    """One request on its way to a peer, and the response on its way back."""

    def __init__(self, request: Request, identity: Identity, body: bytes) -> None:
        self._request = request
        self._body = body
        self._headers = {k: v for k, v in request.headers.items() if k not in _HOP_BY_HOP}
        self._headers[_RELAYED] = "1"
        if not identity.local:  # The peer may see us on loopback, and must not trust that.
            self._headers.setdefault("forwarded", "for=unknown")
        self._stage = "waiting"

    async def run(self, http: aiohttp.ClientSession, peer: Peer) -> None:
        scope, send = self._request.scope, self._request.send
        query = scope["query_string"].decode("latin-1")
        async with http.request(
            scope["method"],
            URL(peer.url).with_path(self._request.path).with_query(query),
            headers=self._headers,
            data=self._body or None,
            allow_redirects=False,
        ) as response:
            pairs = [(name.lower(), value) for name, value in response.raw_headers]
            head = [pair for pair in pairs if pair[0].decode("latin-1") not in _HOP_BY_HOP]
            if response.content_type != "text/event-stream":
                body = await response.read()
                self._stage = "done"
                await self._request.reply(
                    response.status, body, [p for p in head if p[0] != b"content-type"]
                )
                return
            self._stage = "streaming"
            await send({"type": "http.response.start", "status": response.status, "headers": head})
            async for chunk in response.content.iter_any():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            self._stage = "done"
            await send({"type": "http.response.body"})

    async def finish(self) -> None:
        """Unless the response is complete, say that none will come."""
        if self._stage == "done":
            return
        message = decode(self._body) if self._body else None
        request_id = None
        if isinstance(message, Message) and message.method is not None:
            request_id = message.request_id
        lost = HttpError(502, MCPError(_LOST), request_id)
        if self._stage == "waiting":
            raise lost
        last = b"" if request_id is None else b"\n\n" + frame(lost.body)
        await self._request.send({"type": "http.response.body", "body": last})
