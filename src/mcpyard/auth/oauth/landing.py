"""Where the person's browser lands after they have signed in."""

import asyncio
import hmac
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from yarl import URL

from mcpyard.auth.oauth.options import is_local_redirect
from mcpyard.wire.errors import MCPError

_ANY_PORT = "http://127.0.0.1:0/callback"
_HEADERS = {"cache-control": "no-store", "referrer-policy": "no-referrer", "connection": "close"}


class RedirectListener:
    def __init__(self, uri: str) -> None:
        self.uri = uri
        self.state = secrets.token_urlsafe(24)
        self.answer: asyncio.Future[dict[str, str]] = asyncio.get_running_loop().create_future()

    def take(self, url: URL) -> bool:
        """Whether this is the answer to our request. Any web page can send a browser here."""
        query = url.query
        is_ours = hmac.compare_digest(ascii(query.get("state")), ascii(self.state))
        if not is_ours or len(query) != len(set(query)):
            return False
        if not self.answer.done():
            self.answer.set_result(dict(query))
        return True

    async def greet(self, request: web.BaseRequest) -> web.Response:
        if not self.take(request.rel_url):
            text = "This is not the login that is being waited for. Open the newest link."
            return web.Response(status=400, text=text, headers=_HEADERS)
        text = "You can close this tab. The program that asked you to log in shows how it went."
        return web.Response(text=text, headers=_HEADERS)


@asynccontextmanager
async def listen_for_redirect(required: str | None) -> AsyncIterator[RedirectListener]:
    """At the `required` URI, or else on any free port."""
    if required and not is_local_redirect(required):
        yield RedirectListener(required)
        return
    with _bind(URL(required or _ANY_PORT)) as listening:
        redirect = RedirectListener(
            required or str(URL(_ANY_PORT).with_port(listening.getsockname()[1]))
        )
        runner = web.ServerRunner(web.Server(redirect.greet, access_log=None), shutdown_timeout=1)
        await runner.setup()
        try:
            await web.SockSite(runner, listening).start()
            yield redirect
        finally:
            await runner.cleanup()


def _bind(url: URL) -> socket.socket:
    host = "127.0.0.1" if url.host == "localhost" else url.host or ""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, url.port or 0), family=family)
    except OSError as error:
        raise MCPError(
            f"The login cannot listen at {url}: {error.strerror}. Free that port, or register and "
            "set another redirect URI."
        ) from None
