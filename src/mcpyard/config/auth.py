"""The `auth` key."""

import re
from collections.abc import Iterable
from typing import Annotated, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from mcpyard.transport.http.guard import is_loopback
from mcpyard.wire.errors import ConfigError

# Only those with public keys. With a shared secret, whoever can check a token can also make one.
Algorithm = Literal[
    "RS256",
    "RS384",
    "RS512",
    "PS256",
    "PS384",
    "PS512",
    "ES256",
    "ES384",
    "ES512",
    "EdDSA",
    "Ed25519",
]
EVERYTHING = "*"

_SCOPE = re.compile(r"[!#-\[\]-~]+")


class AuthGrant(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """What a token gets if it meets all of `scope`, `group` and `subject` that are given."""

    scope: Annotated[str | None, Meta(description="A scope that the token has.")] = None
    group: Annotated[str | None, Meta(description="A group that its user is in.")] = None
    subject: Annotated[str | None, Meta(description="The one user that it is for.")] = None
    bundles: Annotated[list[str], Meta(description='What it may use; "*" is everything.')] = []
    admin: Annotated[bool, Meta(description="It may use the admin API.")] = False


class AuthSettings(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """The identity provider whose tokens the hub accepts."""

    issuer: Annotated[str, Meta(description="The provider's URL, exactly as in its tokens.")] = ""
    resource: Annotated[
        str | None, Meta(description="The URL of /mcp as clients know it. Default: the hub's own.")
    ] = None
    grants: Annotated[
        list[AuthGrant], Meta(description="What tokens may use. All that match add up.")
    ] = []
    audience: Annotated[
        str | None, Meta(description="Another `aud` that means this hub, beside its URL.")
    ] = None
    scopes: Annotated[
        list[str] | None,
        Meta(description="What clients should ask for. Default: those of grants without admin."),
    ] = None
    subject_claim: Annotated[str, Meta(description="The claim that names the user.")] = "sub"
    groups_claim: Annotated[str, Meta(description="The claim that lists their groups.")] = "groups"
    jwks_url: Annotated[
        str | None, Meta(description="Where the provider's keys are. Default: discovered.")
    ] = None
    algorithms: Annotated[
        list[Algorithm] | None, Meta(description="The signatures to accept. Default: all of these.")
    ] = None

    def __post_init__(self) -> None:
        scopes = [*(self.scopes or ()), *(g.scope for g in self.grants if g.scope is not None)]
        fault = fault_in(self.issuer, self.resource, self.jwks_url, scopes) or self._grants_fault()
        if fault:
            raise ConfigError(f'In "auth", {fault}')

    def _grants_fault(self) -> str | None:
        if not self.grants:
            return '"grants" must say who may use what, as in [{"group": "a", "bundles": ["*"]}].'
        if self.algorithms == []:
            return '"algorithms" is empty, so no token could pass. Leave it out to accept all.'
        for number, grant in enumerate(self.grants):
            if not (grant.scope or grant.group or grant.subject):
                return f'"grants[{number}]" needs a "scope", a "group" or a "subject".'
        return None


def fault_in(
    issuer: str, resource: str | None, jwks_url: str | None, scopes: Iterable[str]
) -> str | None:
    for what, url in (("the issuer", issuer), ("the address of the keys", jwks_url)):
        if url is not None and not _is_url(url, must_be_secure=True):
            return f"{what} must be an https:// URL, or http:// on loopback."
    if resource is not None and not (
        _is_url(resource) and urlsplit(resource).path.endswith("/mcp")
    ):
        return 'the resource must be the whole URL of /mcp, as in "https://mcp.example.com/mcp".'
    if any(not _SCOPE.fullmatch(scope) for scope in scopes):
        return "each scope must be one word of ASCII, without quotes."
    return None


def _is_url(text: str, *, must_be_secure: bool = False) -> bool:
    try:
        url = urlsplit(text)
        is_plain = url.hostname and url.port != 0 and not (url.username or url.fragment)
    except ValueError:
        return False
    may_be_http = not must_be_secure or is_loopback(url.hostname or "")
    schemes = ("https", "http") if may_be_http else ("https",)
    return bool(is_plain and url.scheme in schemes and _SCOPE.fullmatch(text))
