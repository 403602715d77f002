"""Passing a request to the replica that holds its session, parked call, task or stored result.

If that replica is gone, the request is served here, which gives the answer that an expired session
or state gets, and the client starts again.
"""

import asyncio
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from mcpyard.core.caller import Identity
from mcpyard.core.stamps import replica_id_in
from mcpyard.era.inbound.service import Service
from mcpyard.era.vocabulary import SESSION_HEADER
from mcpyard.transport.http.asgi import HttpError, Request
from mcpyard.transport.http.endpoint import Endpoint
from mcpyard.web.replicas.peers import CHECK_SECONDS, Peer, Peers
from mcpyard.wire import sse
from mcpyard.wire.errors import MCPError
from mcpyard.wire.jsonrpc import Message, decode, encode_error

_RELAYED = "mcpyard-relayed"
_HOP_BY_HOP = frozenset(
    {"connection", "content-length", "expect", "keep-alive", "te", "transfer-encoding", "upgrade"}
)
_LOST = "The replica that had this request is gone. A call may or may not have had its effect."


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
        self._relays: dict[asyncio.Task[None], bool] = {}  # Whether each is a standing stream.

    async def streamable(self, request: Request, identity: Identity) -> None:
        if not await self._relayed(
            request, identity, request.headers.get(SESSION_HEADER, "").encode()
        ):
            await super().streamable(request, identity)

    async def legacy_sse(self, request: Request, identity: Identity) -> None:
        if not await self._relayed(request, identity, request.scope["query_string"]):
            await super().legacy_sse(request, identity)

    async def drain(self, seconds: float) -> None:
        self._end_relays(only_standing=True)
        passing = [asyncio.wait(list(self._relays), timeout=seconds)] if self._relays else []
        await asyncio.gather(super().drain(seconds), *passing)
        self._end_relays(only_standing=False)

    def _end_relays(self, *, only_standing: bool) -> None:
        for task, is_standing in self._relays.items():
            if is_standing or not only_standing:
                task.cancel()

    async def _relayed(self, request: Request, identity: Identity, session: bytes) -> bool:
        if _RELAYED in request.headers:
            return False
        receive = request.receive
        body = await _peek(request) if request.scope["method"] == "POST" else b""
        replica_id = replica_id_in(session) if session else _holder_of(body)
        peer = self._peers.find(replica_id)
        if replica_id is None or peer is None or not await self._peers.is_there(replica_id, peer):
            return False
        passage = _RelayedRequest(request, identity, body)
        work = asyncio.create_task(passage.run(self._peers.http, peer))
        gone = asyncio.create_task(Request(request.scope, receive, request.send).disconnected())
        self._relays[work] = request.scope["method"] == "GET"
        try:
            while not (
                await asyncio.wait(
                    [work, gone], timeout=CHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
            )[0]:
                if not await self._peers.is_there(replica_id, peer):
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
        await passage.wind_up()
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
        url = (
            URL(peer.url)
            .with_path(self._request.path)
            .with_query(scope["query_string"].decode("latin-1"))
        )
        async with http.request(
            scope["method"],
            url,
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

    async def wind_up(self) -> None:
        """Unless the response is complete, say that none will come."""
        if self._stage == "done":
            return
        message = decode(self._body) if self._body else None
        is_call = isinstance(message, Message) and message.method is not None
        request_id = message.request_id if is_call and isinstance(message, Message) else None
        if self._stage == "waiting":
            raise HttpError(502, MCPError(_LOST), request_id)
        last = (
            b""
            if request_id is None
            else b"\n\n" + sse.frame(encode_error(request_id, MCPError(_LOST)))
        )
        await self._request.send({"type": "http.response.body", "body": last})
