"""What both HTTP channels need: a connection pool, tokens, safe redirects and clear errors."""

import asyncio
import io
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import aiohttp
from yarl import URL

from mcpyard.core.background import Background
from mcpyard.era.outbound.channel import Channel, HttpRefusal, Receiver
from mcpyard.transport.authorizing import Authorizer, Challenge, LoginRequired
from mcpyard.transport.http.fence import USER_AGENT, SsrfGuard, proxy_for, same_origin, shown
from mcpyard.transport.pacing import TURN_SECONDS, pieces
from mcpyard.wire.errors import ConnectionFailed, MCPError
from mcpyard.wire.jsonrpc import MAX_MESSAGE_BYTES, Message, decode, too_large
from mcpyard.wire.sse import EventParser, SseEvent

JSON = "application/json"
EVENT_STREAM = "text/event-stream"
NETWORK_ERRORS = (aiohttp.ClientError, OSError, asyncio.TimeoutError)

_MAX_REDIRECTS = 5
_LARGE_BODY_BYTES = 1024 * 1024
_CONNECT_SECONDS = 30
_DELIVERY_SECONDS = 30.0  # For a message that no call waits on, and so has no other deadline.
_IDLE_SECONDS = 4  # Node and uvicorn hang up after 5, and a request sent just then would be lost.
_REASON_CHARACTERS = 400
_MAX_RENEWALS = 2  # One for a token that has expired, and one for its scopes.
_CHALLENGE_PART = re.compile(r'([\w.~+-]+)(?:\s*(=)\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*)))?')


class HttpChannel(Channel):
    def __init__(
        self,
        name: str,
        url: str,
        headers: dict[str, str],
        redact: Callable[[str], str],
        authorizer: Authorizer | None = None,
    ) -> None:
        self._name = name
        self._url = URL(url)
        self._own_headers = USER_AGENT | {key.lower(): value for key, value in headers.items()}
        self.redact = redact
        self._authorizer = authorizer
        self._ssrf_guard = SsrfGuard(self._url)
        self._delivery_seconds = _DELIVERY_SECONDS
        self._background = Background()
        self._http: aiohttp.ClientSession | None = None

    async def open(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._http = aiohttp.ClientSession(
            connector=self._ssrf_guard.connector(
                self._url, limit=0, keepalive_timeout=_IDLE_SECONDS
            ),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            headers=self._own_headers,
            proxy=proxy_for(self._url),
        )

    async def close(self) -> None:
        await self._background.close()
        if self._http:
            await self._http.close()
        if self._authorizer:
            await self._authorizer.settle()

    async def _request(
        self,
        method: str,
        headers: dict[str, str],
        data: bytes | None = None,
        url: URL | None = None,
    ) -> aiohttp.ClientResponse:
        """A request that is challenged has had no effect, so it is sent again with a new token."""
        authorizer, renewals = self._authorizer, 0
        if authorizer is None:
            return await self._follow(method, headers, data, url)
        while True:
            token = await authorizer.token()
            bearer = {"authorization": f"Bearer {token}"} if token else {}
            response = await self._follow(method, headers | bearer, data, url)
            if response.status not in (401, 403):
                return response
            fields = _challenge_fields(response.headers.getall("www-authenticate", []))
            if response.status == 403 and fields.get("error") != "insufficient_scope":
                return response
            scopes, metadata = (
                tuple(fields.get("scope", "").split()),
                fields.get("resource_metadata"),
            )
            challenge = Challenge(response.status, scopes, metadata, self._ssrf_guard.zone, token)
            async with response:
                try:
                    if renewals == _MAX_RENEWALS:
                        raise authorizer.refusal(challenge)
                    renewals += 1
                    await authorizer.renew(challenge)
                except LoginRequired as demand:
                    if metadata:
                        raise
                    # It may not be OAuth that the server wants, and then only it can say what is.
                    said = ""
                    with suppress(MCPError, *NETWORK_ERRORS):
                        said = self._words(response, await read_body(response))
                    reason = demand.message + f" It said: {said}" * bool(said)
                    raise LoginRequired(reason, challenge) from None

    async def _follow(
        self, method: str, headers: dict[str, str], data: bytes | None, url: URL | None
    ) -> aiohttp.ClientResponse:
        """Redirects are followed within the origin only, as our headers may hold credentials."""
        assert self._http is not None
        address = url or self._url
        for _ in range(_MAX_REDIRECTS):
            try:
                # aiohttp wants a large body as a file, which it writes in pieces.
                body = io.BytesIO(data) if data and len(data) > _LARGE_BODY_BYTES else data
                response = await self._http.request(
                    method, address, headers=headers, data=body, allow_redirects=False
                )
                if (
                    response.status not in (301, 302, 307, 308)
                    or "location" not in response.headers
                ):
                    if url is None:
                        self._url = address
                    return response
                response.release()
                moved = address.join(URL(response.headers["location"]))
            except (*NETWORK_ERRORS, ValueError) as error:
                raise self._failure(error) from None
            if not same_origin(moved, address):
                reason = f"{self._name} redirects to {shown(moved)}, which is another origin."
                raise ConnectionFailed(f"{reason} If you trust it, use that URL.", sent=False)
            address = moved
        raise ConnectionFailed(f"{self._name} redirects in a circle.", sent=False)

    def _failure(self, error: BaseException) -> ConnectionFailed:
        unsent = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, ValueError)
        if isinstance(error, unsent):
            cause = getattr(error, "os_error", None) or type(error).__name__
            reason = f"{self._name} cannot be reached at {shown(self._url)}: {cause}"
            return ConnectionFailed(self.redact(reason), sent=False)
        return ConnectionFailed(f"The connection to {self._name} broke ({type(error).__name__}).")

    def _words(self, response: aiohttp.ClientResponse, body: bytes) -> str:
        message = decode(body)
        if isinstance(message, Message) and message.error:
            said = message.error.message
        else:
            said = "" if "html" in response.content_type else body[:4096].decode(errors="replace")
        return " ".join(self.redact(said).split())[:_REASON_CHARACTERS]

    def _refusal(self, response: aiohttp.ClientResponse, body: bytes) -> HttpRefusal:
        said = self._words(response, body)
        reason = f"{self._name} answered HTTP {response.status} at {shown(self._url)}"
        if response.status < 300:
            reason += f" with {response.content_type}, which is not MCP"
        elif response.status == 401:
            reason += ", so it needs a valid Authorization header or a login"
        return HttpRefusal(f"{reason}: {said}" if said else f"{reason}.", response.status)


async def read_body(response: aiohttp.ClientResponse) -> bytes:
    chunks, size = [], 0
    while chunk := await response.content.readany():
        chunks.append(chunk)
        size += len(chunk)
        if max(size, response.content_length or 0) > MAX_MESSAGE_BYTES:
            raise too_large(b"").error
    return b"".join(chunks)


async def read_events(
    response: aiohttp.ClientResponse, parser: EventParser
) -> AsyncIterator[SseEvent]:
    parser.restart()
    while chunk := await response.content.readany():
        turn_ends = time.monotonic() + TURN_SECONDS
        for piece in pieces(chunk):
            for event in parser.feed(piece):
                yield event
            if time.monotonic() > turn_ends:
                await asyncio.sleep(0)
                turn_ends = time.monotonic() + TURN_SECONDS


def _challenge_fields(headers: list[str]) -> dict[str, str]:
    """The parameters of the Bearer challenge, which may stand among those of other schemes."""
    fields: dict[str, str] = {}
    for header in headers:
        is_bearer = False
        for name, equals, quoted, bare in _CHALLENGE_PART.findall(header):
            if not equals:
                is_bearer = name.lower() == "bearer"
            elif is_bearer:
                fields.setdefault(name.lower(), re.sub(r"\\(.)", r"\1", quoted) or bare)
    return fields
