"""Giving a target the means to sign in."""

import re
import shlex
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import replace
from yarl import URL

from mcpyard.auth.oauth.keeper import Advice, TokenManager
from mcpyard.auth.oauth.options import OAuth
from mcpyard.config.oauth import OAuthSettings
from mcpyard.core.caller import OWNER
from mcpyard.transport.dialing import Address, Destination
from mcpyard.transport.http.fence import shown

# A server's words end up in a command that a person or a model may paste into any shell.
_PLAIN_SCOPE = re.compile(r"\w[\w:/.+=@*-]{0,199}", re.ASCII)
_MOST_SCOPES = 32


def wants_login(target: Destination, settings: OAuthSettings | None) -> bool:
    """Any address does that has no credentials of its own."""
    place = target.place
    if not isinstance(place, Address) or urlsplit(place.url).username is not None:
        return False
    return settings is not None or "authorization" not in map(str.lower, place.headers)


def token_manager_of(
    target: Destination, options: OAuth, advice: Advice | None = None
) -> TokenManager:
    if not isinstance(target.place, Address) or not wants_login(target, OAuthSettings()):
        raise ValueError("OAuth is for a URL that has no user name in it.")
    return TokenManager(target.name, target.place.url, options, target.masker, advice)


def attached(target: Destination, options: OAuth, advice: Advice) -> Destination:
    """It uses and renews the stored login, and otherwise fails with the advice."""
    return replace(target, authorizer=token_manager_of(target, options, advice))


def stored_name(url: str) -> str:
    """For a server that no configuration names. It is not encrypted, so it leaves out any key."""
    return shown(URL(url))


def login_advice(server: str, principal: str, file: Path | None, scopes: tuple[str, ...]) -> str:
    words = ["mcpyard", "login"]
    options = ["--for", principal] * (principal != OWNER.principal)
    options += ["--config", str(file)] if file else []
    for scope in filter(_PLAIN_SCOPE.fullmatch, scopes[:_MOST_SCOPES]):
        options += "--scope", scope
    words += [*options, "--", server] if server.startswith("-") else [server, *options]
    who = "Run" if principal == OWNER.principal else "Whoever runs the hub can run"
    return f"{who} `{shlex.join(words)}`."
