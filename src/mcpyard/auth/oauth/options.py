"""`OAuth`: how a client signs in, as its user or a configuration says."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from mcpyard.auth.oauth.storage import MemoryStorage, Storage
from mcpyard.config.launch import Launch
from mcpyard.config.oauth import Grant, OAuthSettings
from mcpyard.transport.dialing import is_url
from mcpyard.transport.http.guard import is_loopback
from mcpyard.wire.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class OAuth:
    """How a `Client` signs in. With no arguments it registers itself and opens the browser.

    Args:
        client_id: Of a client that is registered already, with its `client_secret` or its
            `private_key` (RSA or EC, as PEM) and perhaps that key's `key_id`.
        client_metadata_url: Where you publish a client ID metadata document.
        issuer: The only authorization server to use. By default the server names it.
        scopes: What to ask for at first. By default the server says.
        grant: "client_credentials" signs in as the client itself, with no person.
        redirect_uri: Where the browser is sent afterwards. By default a free port on loopback.
        on_login: Gets the link that the person must open, and may be async. It may return the URL
            on which their browser lands, and must if `redirect_uri` is not on loopback.
        storage: Where logins are kept: a folder, or an object with `load`, `save` and `lock`. By
            default they last as long as this object.
    """

    client_id: str | None = None
    client_secret: str | None = field(default=None, repr=False)
    private_key: str | None = field(default=None, repr=False)
    key_id: str | None = None
    client_metadata_url: str | None = None
    issuer: str | None = None
    scopes: Sequence[str] = ()
    grant: Grant = "authorization_code"
    redirect_uri: str | None = None
    on_login: Callable[[str], object] | None = None
    storage: Storage | str | Path = field(default_factory=MemoryStorage)

    def __post_init__(self) -> None:
        scopes = self.scopes if isinstance(self.scopes, str) else " ".join(self.scopes)
        object.__setattr__(self, "scopes", tuple(scopes.split()))
        if fault := self._fault():
            raise ValueError(fault)

    def _fault(self) -> str | None:
        has_proof = self.client_secret or self.private_key
        if self.grant not in ("authorization_code", "client_credentials"):
            return 'The grant must be "authorization_code" or "client_credentials".'
        if self.client_secret and self.private_key:
            return "Give a client secret or a private key, not both."
        if has_proof and not (self.client_id or (self.private_key and self.client_metadata_url)):
            return "A client secret or a private key needs its client id."
        if self.grant == "client_credentials" and not has_proof:
            return "Client credentials need a client secret or a private key."
        if self.issuer and not is_url(self.issuer):
            return "The issuer must be an http(s) address."
        if (url := self.client_metadata_url) and not (_is_https(url) and urlsplit(url).path[1:]):
            return "The client metadata URL must be an https address with a path."
        if (uri := self.redirect_uri) and not (_is_https(uri) or is_local_redirect(uri)):
            return "The redirect URI must be https, or like http://localhost:8765/callback."
        return None


def _is_https(url: str) -> bool:
    return is_url(url) and urlsplit(url).scheme == "https"


def is_local_redirect(uri: str) -> bool:
    return is_url(uri) and not _is_https(uri) and is_loopback(urlsplit(uri).hostname or "")


def configured(base: OAuth, settings: OAuthSettings | None, launch: Launch) -> OAuth:
    """`base` with an entry's settings, whose variables `launch` expands. Raises ConfigError."""
    if settings is None:
        return base
    given = settings.expanded(launch.expand)
    try:
        return dataclasses.replace(base, **given)  # type: ignore[arg-type]
    except ValueError as error:
        raise ConfigError(f'{launch.where}, key "oauth": {error}') from None
