"""From a server's challenge to the authorization server that stands behind it."""

from typing import TypeVar

import msgspec
from msgspec import Struct
from yarl import URL

from mcpyard.auth.issuers import metadata_places
from mcpyard.auth.oauth.records import Authority, Metadata
from mcpyard.transport.authorizing import Challenge
from mcpyard.transport.http.fence import AddressRefused, SsrfGuard, same_origin, shown
from mcpyard.wire.errors import MCPError

T = TypeVar("T")

_QUOTED = 200


class _Resource(Struct):
    """RFC 9728."""

    resource: str
    authorization_servers: list[str] | None = None
    scopes_supported: list[str] | None = None


async def discover(url: str, challenge: Challenge, pinned: str | None) -> Authority:
    """`pinned` is the issuer that the user named, if any."""
    server = URL(url).with_user(None).with_query(None).with_fragment(None)
    origin = str(server.origin())
    ssrf_guard = SsrfGuard(server, challenge.zone)
    places = [challenge.metadata_url] if challenge.metadata_url else []
    places += [f"{origin}/.well-known/oauth-protected-resource{p}" for p in (_path(server), "")]
    published = await _first(ssrf_guard, places, _Resource)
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
        metadata = await _issuer(ssrf_guard, stated or origin, is_stated=bool(stated))
    except AddressRefused as error:
        if pinned or not stated:
            raise
        remedy = "If you trust that issuer, name it in the server's OAuth settings."
        raise AddressRefused(f"{error.message} {remedy}", sent=False) from None
    return Authority(
        metadata or _customary(origin),
        about.resource,
        pinned or origin,
        ssrf_guard.zone,
        about.scopes_supported or [],
        is_guessed=metadata is None,
    )


async def _issuer(ssrf_guard: SsrfGuard, name: str, *, is_stated: bool) -> Metadata | None:
    url = ssrf_guard.checked(name)
    metadata = await _first(ssrf_guard, metadata_places(str(url.origin()), _path(url)), Metadata)
    if metadata is None and is_stated:
        raise MCPError(f"The issuer {shown(url)} publishes no metadata that can be used.")
    # Nobody spelled an issuer that we derived from the server's origin, so a slash may end it.
    if metadata and metadata.issuer not in ([name] if is_stated else [name, f"{name}/"]):
        raise MCPError(
            f"The issuer {name[:_QUOTED]!r} calls itself {metadata.issuer[:_QUOTED]!r}, so it is "
            "not trusted. The two must be the same."
        )
    return metadata


def _customary(origin: str) -> Metadata:
    """For the first servers that had authorization, which needed to publish nothing."""
    endpoints = (f"{origin}/{name}" for name in ("token", "authorize", "register"))
    token, authorize, register = endpoints
    return Metadata(origin, token, authorize, register, code_challenge_methods_supported=["S256"])


async def _first(ssrf_guard: SsrfGuard, places: list[str], kind: type[T]) -> T | None:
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
