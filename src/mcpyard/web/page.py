"""The inspector's page, and signing in to it."""

import asyncio
import hashlib
import secrets
import time
from functools import cache
from pathlib import Path

from mcpyard.core.call import OWNER, Identity
from mcpyard.transport.http.asgi import HttpError, Request
from mcpyard.wire.fields import encode

CODE_SECONDS = 10 * 60
SESSION_SECONDS = 12 * 3600
SESSION_PREFIX = "mcpyi_"
_MAX_KEPT = 64
_FOLDER = Path(__file__).with_name("inspector")
_TYPES = {
    ".html": b"text/html; charset=utf-8",
    ".js": b"text/javascript; charset=utf-8",
    ".css": b"text/css; charset=utf-8",
    ".svg": b"image/svg+xml",
}
# With no trusted types, the browser itself refuses every way of turning text into markup.
_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    b"img-src 'self' data:; media-src data:; base-uri 'none'; form-action 'none'; "
    b"frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]
_SIGNED_IN = Identity(OWNER.principal, admin=True)
_ELSEWHERE = "MCP is served at /mcp, and at /sse for clients of HTTP+SSE. The inspector is at /."
_FOR_A_LINK = "`mcpyard inspect` gives a new link."


class _ExpiringSecrets:
    """Random secrets that expire. They are kept as digests, so a lookup's timing tells nothing.

    A link ends up in logs and histories, so what it holds works once and not for long.
    """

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


class InspectorPage:
    def __init__(self) -> None:
        self.target: str | None = None  # What `mcpyard inspect` started this hub for.
        self._codes = _ExpiringSecrets(CODE_SECONDS)
        self._sessions = _ExpiringSecrets(SESSION_SECONDS, SESSION_PREFIX)

    def link(self, origin: str) -> str:
        """A browser sends a fragment to no server, so no proxy's log gets the code."""
        return f"{origin}/#code={self._codes.issue()}"

    def invitation(self, origin: str, *, with_code: bool = False) -> str:
        """A line for whoever started the hub."""
        if not with_code:
            return "To open the inspector: mcpyard inspect"
        return (
            f"The inspector is at {self.link(origin)}\n"
            f"That link works once, within {CODE_SECONDS // 60} minutes. {_FOR_A_LINK}"
        )

    def signed_in(self, request: Request) -> Identity | None:
        """None if the request claims no session. Being a header, no other site can send it."""
        secret = _bearer(request)
        if not secret.startswith(SESSION_PREFIX):
            return None
        if not self._sessions.is_valid(secret):
            raise HttpError(401, f"This session has ended. {_FOR_A_LINK}")
        return _SIGNED_IN

    async def serve(self, request: Request, path: str) -> None:
        """For `/` and everything under `/inspector`, with no token."""
        verb, file = request.scope["method"], _files().get(path)
        if (verb, path) == ("POST", "/inspector/session"):
            await self._sign_in(request)
        elif (verb, path) == ("DELETE", "/inspector/session"):
            self._sessions.take(_bearer(request))
            await request.reply(200, b"{}", _HEADERS)
        elif verb not in ("GET", "HEAD") or file is None or _is_mcp_client(request):
            raise HttpError(404, _ELSEWHERE)
        else:
            body = await asyncio.to_thread(file.read_bytes)
            head = [(b"content-type", _TYPES[file.suffix]), (b"content-length", b"%d" % len(body))]
            await request.send(
                {"type": "http.response.start", "status": 200, "headers": head + _HEADERS}
            )
            await request.send({"type": "http.response.body", "body": body})

    async def _sign_in(self, request: Request) -> None:
        if self._codes.take(_bearer(request)):
            await request.reply(200, encode({"secret": self._sessions.issue()}), _HEADERS)
        else:
            reason = f"That link has been used, or is too old. {_FOR_A_LINK}"
            await request.reply(401, encode({"error": reason}), _HEADERS)


@cache
def _files() -> dict[str, Path]:
    """By path. No request's path ever reaches the file system."""
    files = (file for file in _FOLDER.rglob("*") if file.suffix in _TYPES)
    found = {f"/inspector/{file.relative_to(_FOLDER).as_posix()}": file for file in files}
    found[""] = found.pop("/inspector/index.html")
    return found


def _bearer(request: Request) -> str:
    return request.headers.get("authorization", "").removeprefix("Bearer ")


def _is_mcp_client(request: Request) -> bool:
    return "text/event-stream" in request.headers.get("accept", "")
