"""What both HTTP channels need, and the one for HTTP+SSE."""

import asyncio
import io
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import aiohttp
from yarl import URL

from mcpyard.core.background import Background
from mcpyard.era.outbound.link import (
    Authorizer,
    Challenge,
    Channel,
    HeaderMap,
    HttpRefusal,
    Link,
    LoginRequired,
)
from mcpyard.transport.http.ssrf import USER_AGENT, SsrfGuard, proxy_for, same_origin, shown
from mcpyard.transport.process import TURN_SECONDS, pieces
from mcpyard.wire.errors import ConnectionFailed, MCPError
from mcpyard.wire.framing import EventParser, SseEvent
from mcpyard.wire.jsonrpc import MAX_MESSAGE_BYTES, Message, RequestId, decode, too_large

JSON = "application/json"
EVENT_STREAM = "text/event-stream"
NETWORK_ERRORS = (aiohttp.ClientError, OSError, asyncio.TimeoutError)

_REDIRECTS = (301, 302, 307, 308)
_MAX_REDIRECTS = 5
_LARGE_BODY_BYTES = 1024 * 1024
_CONNECT_SECONDS = 30
_DELIVERY_SECONDS = 30.0  # For a message that no call waits on, and so has no other deadline.
_IDLE_SECONDS = 4  # Node and uvicorn hang up after 5, and a request sent just then would be lost.
_REASON_CHARACTERS = 400
_MAX_RENEWALS = 2  # One for a token that has expired, and one for its scopes.
_CHALLENGE_PART = re.compile(r'([\w.~+-]+)(?:\s*(=)\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*)))?')
_POST_HEADERS = {"content-type": JSON}
_ORDERING_SECONDS = 1.0


class HttpChannel(Channel):
    def __init__(
        self,
        name: str,
        url: str,
        headers: HeaderMap,
        redact: Callable[[str], str],
        authorizer: Authorizer | None,
    ) -> None:
        self._name = name
        self._url = URL(url)
        self._own_headers = USER_AGENT | {key.lower(): value for key, value in headers.items()}
        self.redact = redact
        self._authorizer = authorizer
        self._ssrf_guard = SsrfGuard(self._url)
        self._delivery_seconds = _DELIVERY_SECONDS
        self._background = Background()
        self._posts: dict[RequestId, asyncio.Task[None]] = {}  # Of the requests under way.
        self._http: aiohttp.ClientSession | None = None

    async def open(self, link: Link) -> None:
        self._link = link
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
        headers: HeaderMap,
        data: bytes | None = None,
        url: URL | None = None,
    ) -> aiohttp.ClientResponse:
        """A request that is challenged has had no effect, so it is sent again with a new token."""
        authorizer, renewals = self._authorizer, 0
        if authorizer is None:
            return await self._follow_redirects(method, headers, data, url)
        while True:
            token = await authorizer.token()
            bearer = {"authorization": f"Bearer {token}"} if token else {}
            response = await self._follow_redirects(method, headers | bearer, data, url)
            if response.status not in (401, 403):
                return response
            fields = _challenge_fields(response.headers.getall("www-authenticate", []))
            if response.status == 403 and fields.get("error") != "insufficient_scope":
                return response
            scopes = tuple(fields.get("scope", "").split())
            metadata = fields.get("resource_metadata")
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
                        said = self._error_text(response, await read_body(response))
                    reason = demand.message + f" It said: {said}" * bool(said)
                    raise LoginRequired(reason, challenge) from None

    async def _follow_redirects(
        self, method: str, headers: HeaderMap, data: bytes | None, url: URL | None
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
                if response.status not in _REDIRECTS or "location" not in response.headers:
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

    def _error_text(self, response: aiohttp.ClientResponse, body: bytes) -> str:
        message = decode(body)
        if isinstance(message, Message) and message.error:
            said = message.error.message
        else:
            said = "" if "html" in response.content_type else body[:4096].decode(errors="replace")
        return " ".join(self.redact(said).split())[:_REASON_CHARACTERS]

    def _refusal(self, response: aiohttp.ClientResponse, body: bytes) -> HttpRefusal:
        said = self._error_text(response, body)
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


class SseChannel(HttpChannel):
    predates_stateless = True

    async def open(self, link: Link) -> None:
        await super().open(link)
        response = await self._request("GET", {"accept": EVENT_STREAM})
        try:
            if response.status != 200 or response.content_type != EVENT_STREAM:
                raise self._refusal(response, await read_body(response))
            events = read_events(response, EventParser())
            self._endpoint = await self._find_endpoint(events)
        except NETWORK_ERRORS as error:
            response.close()
            raise self._failure(error) from None
        except BaseException:
            response.close()
            raise
        self._background.spawn(self._read(response, events))

    async def _find_endpoint(self, events: AsyncIterator[SseEvent]) -> URL:
        async for event in events:
            if event.name == "endpoint":
                with suppress(ValueError):
                    endpoint = self._url.join(URL(event.data.decode().strip()))
                    if same_origin(endpoint, self._url):
                        return endpoint
                raise ConnectionFailed(f"{self._name} wants messages posted to another origin.")
        raise ConnectionFailed(f"{self._name} closed its stream without naming an endpoint.")

    async def _read(
        self, response: aiohttp.ClientResponse, events: AsyncIterator[SseEvent]
    ) -> None:
        ending = ConnectionFailed(f"{self._name} closed its stream.")
        try:
            async with response:
                async for event in events:
                    if event.name == "message":
                        self._link.received(decode(event.data))
        except MCPError as error:
            ending = ConnectionFailed(f"{self._name} sent what cannot be read. {error.message}")
        except NETWORK_ERRORS as error:
            ending = self._failure(error)
        self._link.closed(ending)

    def send(self, data: bytes, request_id: RequestId | None, headers: HeaderMap | None) -> None:
        # A cancellation must not overtake the request that it is about.
        earlier = list(self._posts.values()) if request_id is None else []
        post = self._background.spawn(self._post(data, request_id, earlier))
        if request_id is not None:
            self._posts[request_id] = post
            post.add_done_callback(lambda _: self._posts.pop(request_id, None))

    def drop(self, request_id: RequestId) -> None:
        if post := self._posts.get(request_id):  # Some servers hold it until the call is done.
            asyncio.get_running_loop().call_later(self._delivery_seconds, post.cancel)

    async def establish(self, version: str, initialized: bytes) -> None:
        await self._post(initialized, None, [])

    async def _post(
        self, data: bytes, request_id: RequestId | None, earlier: list[asyncio.Task[None]]
    ) -> None:
        if earlier:
            await asyncio.wait(earlier, timeout=_ORDERING_SECONDS)
        try:
            async with (
                asyncio.timeout(self._delivery_seconds if request_id is None else None),
                await self._request("POST", _POST_HEADERS, data, self._endpoint) as response,
            ):
                body = await read_body(response)
                if response.status >= 300:
                    raise self._refusal(response, body)
        except Exception as error:  # Whatever went wrong, the call must not hang.
            if request_id is not None:
                failure = error if isinstance(error, MCPError) else self._failure(error)
                self._link.request_failed(request_id, failure)
            if isinstance(error, HttpRefusal) and error.status == 404:
                # A proxy can keep the stream open after the server behind it has restarted.
                self._link.closed(ConnectionFailed(f"{self._name} has forgotten our session."))
