"""An OAuth protected resource: its URLs, its metadata (RFC 9728), and its challenges.

Every URL comes from the settings and none from a request, whose sender could otherwise choose the
audience that their token is held against.
"""

import re
from collections.abc import Sequence
from urllib.parse import urlsplit

from mcpyard.auth.bearer import AccessDenied, invalid_token
from mcpyard.transport.http.asgi import HttpError, Request
from mcpyard.wire.fields import encode, present

WELL_KNOWN = "/.well-known/oauth-protected-resource"

_MAIN = "/mcp"
_ENDPOINT = re.compile(r"/(?:mcp|sse)(/[A-Za-z0-9_-]{1,64})?")


class ProtectedResource:
    def __init__(self, url: str, issuer: str, scopes: Sequence[str], audience: str | None) -> None:
        """`url` is that of /mcp. The other endpoints are resources too, beside it."""
        self.host = urlsplit(url).netloc
        self._base = _canonical(url).removesuffix(_MAIN)
        self._prefix = urlsplit(self._base).path
        self._issuer = issuer
        self._scopes = [scope for scope in dict.fromkeys(scopes) if scope != "offline_access"]
        self._audience = audience
        self._everywhere = {audience, f"{self._base}/mcp", f"{self._base}/sse"}

    def check_audience(self, audiences: Sequence[str], path: str) -> None:
        """A token for the URL of one bundle is good for that bundle alone."""
        if not self._everywhere.isdisjoint(audiences):
            return
        endpoint = _ENDPOINT.fullmatch(path)
        bundle = (endpoint and endpoint[1]) or ""
        meant = {f"{self._base}/{door}{part}" for door in ("mcp", "sse") for part in ("", bundle)}
        if meant.isdisjoint(map(_canonical, audiences)):
            wanted = " or ".join(filter(None, [self._base + _MAIN, self._audience]))
            raise invalid_token(f"The token is for another audience. Its `aud` must be {wanted}.")

    async def describe(self, request: Request) -> None:
        """It answers alike for any name of a bundle, since it is open to all."""
        if request.scope["method"] not in ("GET", "HEAD"):
            raise HttpError(405, "Metadata is read with GET.", headers=[(b"allow", b"GET, HEAD")])
        asked = request.scope["path"].partition(WELL_KNOWN)[2].rstrip("/")
        paths = (asked.removeprefix(self._prefix) or _MAIN, asked)
        path = next(filter(_ENDPOINT.fullmatch, paths), None)
        if path is None:
            raise HttpError(404, f"There is no such resource. See {self._metadata_url(_MAIN)}.")
        metadata = present(
            resource=self._base + path,
            authorization_servers=[self._issuer],
            scopes_supported=self._scopes or None,
            bearer_methods_supported=["header"],
        )
        await request.reply(200, encode(metadata), [(b"cache-control", b"max-age=300")])

    def challenge(self, refusal: HttpError, path: str) -> HttpError:
        """The refusal, with what a client needs in order to sign in."""
        if not isinstance(refusal, AccessDenied):
            return refusal
        hints = refusal.hints | {"resource_metadata": self._metadata_url(path)}
        if refusal.status == 401:
            hints["scope"] = " ".join(self._scopes)
        return AccessDenied(refusal.status, refusal.message, refusal.request_id, **hints)

    def _metadata_url(self, path: str) -> str:
        """Below the mount point, if there is one, since nothing above it is routed here."""
        return self._base + WELL_KNOWN + (path if _ENDPOINT.fullmatch(path) else _MAIN)


def _canonical(url: str) -> str:
    scheme, _, rest = url.rstrip("/").partition("://")
    host, slash, path = rest.partition("/")
    scheme = scheme.lower()
    host = host.lower().removesuffix(":443" if scheme == "https" else ":80")
    return f"{scheme}://{host}{slash}{path}"
