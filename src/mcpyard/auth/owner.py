"""The owner's bearer token: making it, and who its holder is."""

import os

from mcpyard.auth.named import new_token
from mcpyard.config.home import Home, kept_secret
from mcpyard.core.caller import OWNER, Identity
from mcpyard.transport.http.asgi import Request
from mcpyard.transport.http.guard import is_loopback
from mcpyard.wire.errors import ConfigError

TOKEN_VARIABLE = "MCPYARD_TOKEN"  # noqa: S105

_PROXY_HEADERS = frozenset({"forwarded", "x-forwarded-for", "x-real-ip"})


def owner_token(home: Home) -> str:
    token, source = os.environ.get(TOKEN_VARIABLE, "").strip(), TOKEN_VARIABLE
    if not token:
        source = str(home.token_file)
        try:
            token = kept_secret(home.token_file, new_token).decode(errors="replace")
        except OSError as error:
            reason = f"The token cannot be kept in {source}: {error.strerror}."
            raise ConfigError(f"{reason} Set MCPYARD_HOME or {TOKEN_VARIABLE}.") from None
    if not (token and token.isascii() and token.isprintable()):
        raise ConfigError(f"{source} must hold one line of ASCII. Remove it to get a new token.")
    return token


def as_owner(request: Request, *, admin: bool) -> Identity:
    """A reverse proxy on this machine connects from loopback too, but says whom it is for."""
    client = request.scope.get("client")
    direct = client and is_loopback(client[0]) and _PROXY_HEADERS.isdisjoint(request.headers)
    return Identity(OWNER.principal, local=bool(direct), admin=admin)
