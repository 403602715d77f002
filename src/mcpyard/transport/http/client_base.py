"""What both HTTP channels need: a connection pool, safe redirects, and errors worth reading."""

import asyncio
import io
import re
import urllib.request
from collections.abc import AsyncIterator, Callable

import aiohttp
from yarl import URL

from mcpyard.core.background import Background
from mcpyard.era.outbound.channel import Channel, HttpRefusal, Receiver
from mcpyard.transport.http.guard import is_loopback
from mcpyard.version import VERSION
from mcpyard.wire.errors import ConnectionFailed
from mcpyard.wire.jsonrpc import MAX_MESSAGE_BYTES, Message, decode, too_large
from mcpyard.wire.sse import Event, EventParser

JSON = "application/json"
EVENT_STREAM = "text/event-stream"
NETWORK_ERRORS = (aiohttp.ClientError, OSError, asyncio.TimeoutError)

_MAX_REDIRECTS = 5
_LARGE_BODY_BYTES = 1024 * 1024
_CONNECT_SECONDS = 30
_IDLE_SECONDS = 4  # Node and uvicorn hang up after 5, and a request sent just then would be lost.
_REASON_CHARACTERS = 400


class HttpChannel(Channel):
    def __init__(
        self, name: str, url: str, headers: dict[str, str], redact: Callable[[str], str]
    ) -> None:
        self._name = name
        self._url = URL(url)
        self._own_headers = {"user-agent": f"mcpyard/{VERSION}"}
        self._own_headers |= {key.lower(): value for key, value in headers.items()}
        self.redact = redact
        self._background = Background()
        self._http: aiohttp.ClientSession | None = None

    async def open(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            headers=self._own_headers,
            proxy=proxy_for(self._url),
        )

    async def close(self) -> None:
        await self._background.close()
        if self._http:
            await self._http.close()

    async def _request(
        self,
        method: str,
        headers: dict[str, str],
        data: bytes | None = None,
        url: URL | None = None,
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
                reason = f"{self._name} redirects to {_shown(moved)}, which is another origin."
                raise ConnectionFailed(f"{reason} If you trust it, use that URL.", sent=False)
            address = moved
        raise ConnectionFailed(f"{self._name} redirects in a circle.", sent=False)

    def _failure(self, error: BaseException) -> ConnectionFailed:
        unsent = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, ValueError)
        if isinstance(error, unsent):
            cause = getattr(error, "os_error", None) or type(error).__name__
            reason = f"{self._name} cannot be reached at {_shown(self._url)}: {cause}"
            return ConnectionFailed(self.redact(reason), sent=False)
        return ConnectionFailed(f"The connection to {self._name} broke ({type(error).__name__}).")

    def _refusal(self, response: aiohttp.ClientResponse, body: bytes) -> HttpRefusal:
        message = decode(body)
        if isinstance(message, Message) and message.error:
            said = message.error.message
        else:
            said = "" if "html" in response.content_type else body[:4096].decode(errors="replace")
        said = " ".join(self.redact(said).split())[:_REASON_CHARACTERS]
        reason = f"{self._name} answered HTTP {response.status} at {_shown(self._url)}"
        if response.status < 300:
            reason += f" with {response.content_type}, which is not MCP"
        elif response.status == 401:
            reason += ", so it needs a valid Authorization header"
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
) -> AsyncIterator[Event]:
    parser.restart()
    while chunk := await response.content.readany():
        for event in parser.feed(chunk):
            yield event


def same_origin(one: URL, other: URL) -> bool:
    return (one.scheme, one.host, one.port) == (other.scheme, other.host, other.port)


def _shown(url: URL) -> str:
    """Without the places where services put keys: user, query, and long path segments."""
    path = re.sub(r"[^/]{20,}", "…", url.path)
    return f"{url.origin()}{path}" if url.absolute else path


def proxy_for(url: URL) -> str | None:
    """Looked up once; aiohttp's `trust_env` would do it, in a thread, for every request."""
    host = url.host or ""
    if is_loopback(host) or urllib.request.proxy_bypass(host):
        return None
    return urllib.request.getproxies().get(url.scheme)
