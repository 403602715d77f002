"""Finding a server's authorization server, registering there, and getting tokens from it."""

import base64
import re
import time
from collections.abc import Iterable
from typing import Annotated, Any, TypeVar
from urllib.parse import quote_plus, urlencode

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace
from yarl import URL

from mcpyard.auth.bearer import metadata_places
from mcpyard.auth.oauth.options import (
    Authority,
    Login,
    Metadata,
    OAuth,
    Registration,
    is_local_redirect,
)
from mcpyard.core.masking import Masker
from mcpyard.era.outbound.link import Challenge
from mcpyard.transport.http.ssrf import AddressRefused, Fetched, SsrfGuard, same_origin, shown
from mcpyard.version import VERSION
from mcpyard.wire.errors import MCPError

T = TypeVar("T")

_QUOTED = 200
_EARLY_SECONDS = 60  # A token is renewed this long before it expires, or else halfway.
_BUSY = (408, 429)
_SECRET_METHODS = ("client_secret_basic", "client_secret_post")
_SECRET_FIELDS = ("code", "code_verifier", "refresh_token", "token", "client_assertion")
_REGISTER_BY_HAND = (
    "Register a client there, and give its client id in the server's OAuth settings."
)


class _Resource(Struct):
    """RFC 9728."""

    resource: str
    authorization_servers: list[str] | None = None
    scopes_supported: list[str] | None = None


class IssuerRefused(MCPError):
    """The issuer said no. `error` is its code, such as `invalid_grant`, or else empty."""

    def __init__(self, message: str, error: str) -> None:
        super().__init__(message)
        self.error = error


class _Tokens(Struct):
    access_token: Annotated[str, Meta(pattern=r"\A[!-~]+\Z")]  # It goes into a header.
    refresh_token: str | None = None
    expires_in: Annotated[float, Meta(le=1e12)] | None = None


async def discover(url: str, challenge: Challenge, pinned: str | None) -> Authority:
    """`pinned` is the issuer that the user named, if any."""
    server = URL(url).with_user(None).with_query(None).with_fragment(None)
    origin = str(server.origin())
    ssrf_guard = SsrfGuard(server, challenge.zone)
    places = [challenge.metadata_url] if challenge.metadata_url else []
    places += [f"{origin}/.well-known/oauth-protected-resource{p}" for p in (_path(server), "")]
    published = await _first_document(ssrf_guard, places, _Resource)
    if published and not _covers(published.resource, server):
        raise MCPError(
            f"The server wants a token for {published.resource[:_QUOTED]!r}, which is not "
            f"{shown(server)}. If that is its real address, use it."
        )
    about = published or _Resource(origin + _path(server))
    named = about.authorization_servers or []
    if pinned and named and pinned.rstrip("/") not in [name.rstrip("/") for name in named]:
        raise MCPError(f"The server's issuer is {named[0][:_QUOTED]!r}, and not {pinned}.")
    if pinned:
        ssrf_guard = SsrfGuard(pinned)
    stated = pinned or next(iter(named), None)
    try:
        metadata = await _issuer_metadata(ssrf_guard, stated or origin, is_stated=bool(stated))
    except AddressRefused as error:
        if pinned or not stated:
            raise
        remedy = "If you trust that issuer, name it in the server's OAuth settings."
        raise AddressRefused(f"{error.message} {remedy}", sent=False) from None
    return Authority(
        metadata or _default_metadata(origin),
        about.resource,
        pinned or origin,
        ssrf_guard.zone,
        about.scopes_supported or [],
        is_guessed=metadata is None,
    )


async def _issuer_metadata(ssrf_guard: SsrfGuard, name: str, *, is_stated: bool) -> Metadata | None:
    url = ssrf_guard.checked(name)
    places = metadata_places(str(url.origin()), _path(url))
    metadata = await _first_document(ssrf_guard, places, Metadata)
    if metadata is None and is_stated:
        raise MCPError(f"The issuer {shown(url)} publishes no metadata that can be used.")
    # Nobody spelled an issuer that we derived from the server's origin, so a slash may end it.
    if metadata and metadata.issuer not in ([name] if is_stated else [name, f"{name}/"]):
        raise MCPError(
            f"The issuer {name[:_QUOTED]!r} calls itself {metadata.issuer[:_QUOTED]!r}, so it is "
            "not trusted. The two must be the same."
        )
    return metadata


def _default_metadata(origin: str) -> Metadata:
    """For the first servers that had authorization, which needed to publish nothing."""
    token, authorize, register = f"{origin}/token", f"{origin}/authorize", f"{origin}/register"
    return Metadata(origin, token, authorize, register, code_challenge_methods_supported=["S256"])


async def _first_document(ssrf_guard: SsrfGuard, places: list[str], kind: type[T]) -> T | None:
    for place in dict.fromkeys(places):
        answer = await ssrf_guard.get(place)
        if answer.status >= 500 or answer.status == 429:  # Not a sign that it has no such thing.
            raise MCPError(f"{shown(URL(place))} answered HTTP {answer.status}. Try again later.")
        if answer.status == 200:
            try:
                return msgspec.json.decode(answer.body, type=kind)
            except (ValueError, RecursionError):
                continue  # Many sites answer every path with a page.
    return None


def _path(url: URL) -> str:
    return url.raw_path.rstrip("/")


def _covers(resource: str, server: URL) -> bool:
    """Otherwise a server could collect tokens that are meant for another."""
    try:
        claimed = URL(resource)
        return same_origin(claimed, server) and f"{_path(server)}/".startswith(f"{_path(claimed)}/")
    except ValueError:
        return False


def known_client(options: OAuth, authority: Authority) -> Registration | None:
    if options.client_id:
        return Registration(options.client_id)
    if options.client_metadata_url and authority.metadata.client_id_metadata_document_supported:
        return Registration(options.client_metadata_url)
    return None


async def register(authority: Authority, redirect_uri: str, scopes: list[str]) -> Registration:
    metadata = authority.metadata
    if not metadata.registration_endpoint:
        raise MCPError(f"{_name(authority)} lets no client register itself. {_REGISTER_BY_HAND}")
    offered = metadata.token_endpoint_auth_methods_supported or ["none"]
    method = next((m for m in ("none", *_SECRET_METHODS) if m in offered), "none")
    about: dict[str, Any] = {
        "client_name": "mcpyard",
        "software_version": VERSION,
        "application_type": "native" if is_local_redirect(redirect_uri) else "web",
        "redirect_uris": [redirect_uri],
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "token_endpoint_auth_method": method,
    }
    if scopes:
        about["scope"] = " ".join(scopes)
    answer = await ssrf_guard_of(authority).post(
        metadata.registration_endpoint,
        {"content-type": "application/json"},
        msgspec.json.encode(about),
    )
    try:
        return _read(authority, answer, Registration, "register a client", ())
    except MCPError as error:
        if authority.is_guessed:
            raise MCPError(
                f"{_name(authority)} shows no sign of offering OAuth. If it takes an API key, send "
                "that in a header."
            ) from None
        raise MCPError(f"{error.message} {_REGISTER_BY_HAND}") from None


async def with_tokens(login: Login, options: OAuth, grant: str, **fields: str) -> Login:
    """The login, with the tokens that this grant gives."""
    authority, asked_at = login.authority, time.time()
    form = {"grant_type": grant, "resource": authority.resource, **fields}
    answer = await _post(login, options, authority.metadata.token_endpoint, form)
    secrets = [login.client.client_secret, options.client_secret, *map(form.get, _SECRET_FIELDS)]
    tokens = _read(authority, answer, _Tokens, "give a token", secrets)
    life = max(tokens.expires_in or 0, 0)
    return replace(
        login,
        access_token=tokens.access_token,
        refresh_token=tokens.refresh_token or login.refresh_token,
        expires_at=asked_at + life if life else None,
        renew_at=asked_at + max(life - _EARLY_SECONDS, life / 2) if life else None,
    )


async def revoke(login: Login, options: OAuth) -> bool:
    """Whether the issuer has confirmed that the tokens are void (RFC 7009)."""
    endpoint = login.authority.metadata.revocation_endpoint
    held = {"refresh_token": login.refresh_token, "access_token": login.access_token}
    statuses = [
        (await _post(login, options, endpoint, {"token": token, "token_type_hint": kind})).status
        for kind, token in held.items()
        if endpoint and token
    ]
    return statuses[:1] == [200]  # Many cannot revoke an access token, which soon expires anyway.


async def _post(login: Login, options: OAuth, endpoint: str, form: dict[str, str]) -> Fetched:
    client, metadata = login.client, login.authority.metadata
    headers = {"content-type": "application/x-www-form-urlencoded"}
    is_configured = client.client_id in (options.client_id, options.client_metadata_url)
    secret = options.client_secret if is_configured else client.client_secret
    offered = metadata.token_endpoint_auth_methods_supported or _SECRET_METHODS
    method = client.token_endpoint_auth_method or next(
        (method for method in _SECRET_METHODS if method in offered), "none"
    )
    if is_configured and options.private_key:
        from mcpyard.auth.jwt import assertion

        form |= assertion(client.client_id, metadata.issuer, options.private_key, options.key_id)
    elif secret and method == "client_secret_basic":
        pair = f"{quote_plus(client.client_id)}:{quote_plus(secret)}"
        headers["authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
    elif secret and method == "client_secret_post":
        form["client_secret"] = secret
    if "authorization" not in headers:
        form["client_id"] = client.client_id
    return await ssrf_guard_of(login.authority).post(endpoint, headers, urlencode(form).encode())


def _read(
    authority: Authority, answer: Fetched, kind: type[T], aim: str, secrets: Iterable[str | None]
) -> T:
    try:
        fields = msgspec.json.decode(answer.body, type=dict[str, Any])
    except (ValueError, RecursionError):
        fields = {}
    failure = f"{_name(authority)} did not {aim}"
    if answer.status >= 500 or answer.status in _BUSY:
        raise MCPError(f"{failure}: it answered HTTP {answer.status}.")
    if fields.get("error"):  # Some issuers send one with status 200.
        said = Masker(secrets).known(f"{fields['error']} {fields.get('error_description') or ''}")
        raise IssuerRefused(f"{failure}: {one_line(said)}.", str(fields["error"]))
    if answer.status // 100 != 2:
        raise IssuerRefused(f"{failure}: it answered HTTP {answer.status}.", "")
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        raise MCPError(f"{failure}: its answer cannot be used ({error}).") from None


def ssrf_guard_of(authority: Authority) -> SsrfGuard:
    return SsrfGuard(authority.fenced_by, authority.zone)


def one_line(text: str) -> str:
    """An issuer's words, in the characters that OAuth allows them."""
    return re.sub(r"[^!-~]+", " ", text[:300]).strip().rstrip(".")


def _name(authority: Authority) -> str:
    return shown(URL(authority.metadata.issuer)).rstrip("/")
