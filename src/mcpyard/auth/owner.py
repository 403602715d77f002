"""The owner's bearer token: making it, and checking requests for it."""

import hmac
import os
import secrets
from contextlib import suppress

from mcpyard.config.home import Home, write_private
from mcpyard.core.call import OWNER, Identity
from mcpyard.transport.http.asgi import Refused, Request
from mcpyard.transport.http.guard import is_loopback
from mcpyard.wire.errors import ConfigError

TOKEN_VARIABLE = "MCPYARD_TOKEN"  # noqa: S105

_REMOTE_OWNER = Identity(OWNER.principal)
_PROXY_HEADERS = frozenset({"forwarded", "x-forwarded-for", "x-real-ip"})
_REMEDY = (
    "Send the header `Authorization: Bearer TOKEN`. To get the token, run `mcpyard token` as the "
    f"user who runs the hub; or set {TOKEN_VARIABLE} before starting it."
)


def owner_token(home: Home) -> str:
    token, source = os.environ.get(TOKEN_VARIABLE, "").strip(), TOKEN_VARIABLE
    if not token:
        source = str(home.token_file)
        try:
            if not home.token_file.exists():
                with suppress(FileExistsError):
                    fresh = f"mcpy_{secrets.token_urlsafe(32)}\n"
                    write_private(home.token_file, fresh.encode(), replace=False)
            token = home.token_file.read_text("utf-8-sig", "replace").strip()
        except OSError as error:
            reason = f"The token cannot be kept in {source}: {error.strerror}."
            raise ConfigError(f"{reason} Set MCPYARD_HOME or {TOKEN_VARIABLE}.") from None
    if not (token and token.isascii() and token.isprintable()):
        raise ConfigError(f"{source} must hold one line of ASCII. Remove it to get a new token.")
    return token


def as_owner(request: Request) -> Identity:
    """A reverse proxy on this machine connects from loopback too, but says whom it is for."""
    client = request.scope.get("client")
    direct = client and is_loopback(client[0]) and _PROXY_HEADERS.isdisjoint(request.headers)
    return OWNER if direct else _REMOTE_OWNER


class OwnerCheck:
    def __init__(self, token: str) -> None:
        self._token = token.encode()

    def __call__(self, request: Request) -> Identity:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), self._token):
            return as_owner(request)
        challenge = b'Bearer realm="mcpyard"' + (b', error="invalid_token"' if scheme else b"")
        reason = "That is not this hub's token." if scheme else "This hub needs a token."
        raise Refused(401, f"{reason} {_REMEDY}", headers=[(b"www-authenticate", challenge)])
