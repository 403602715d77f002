"""Checking an issuer's JWTs. A token's signature is checked once, and then remembered."""

import time
import warnings
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any, get_args

import msgspec
from joserfc import jws
from joserfc.errors import JoseError, SecurityWarning
from msgspec import Struct

from mcpyard.auth.bearer import invalid_token
from mcpyard.auth.keys import IssuerKeys
from mcpyard.auth.named import digest_of
from mcpyard.auth.resource import ProtectedResource
from mcpyard.config.auth import Algorithm
from mcpyard.transport.http.asgi import HttpError, Request
from mcpyard.transport.http.leases import Lease

PRINCIPAL_PREFIX = "oauth:"  # No named token can have a colon.
MAX_TOKEN_LENGTH = 32 * 1024
_MAX_SUBJECT_LENGTH = 249
_MAX_REMEMBERED = 4096
_CLOCK_SKEW_SECONDS = 60
_EXPIRED = "The token has expired. Refresh it, or sign in again."


class _Registered(Struct):
    iss: str
    exp: float
    aud: str | list[str]
    nbf: float = 0


class Jwt(Struct):
    """What a sound token says. Whether its audience is this server is the caller's question."""

    subject: str
    scopes: frozenset[str]
    groups: frozenset[str]
    audiences: list[str]
    key: str
    lease: Lease

    @property
    def principal(self) -> str:
        return PRINCIPAL_PREFIX + self.subject


class _Registry(jws.JWSRegistry):
    max_header_length = 16 * 1024  # Some issuers put a certificate there.
    max_signature_length = 2048


class JwtVerifier:
    def __init__(
        self,
        issuer: str,
        jwks_url: str | None = None,
        algorithms: Collection[str] | None = None,
        subject_claim: str = "sub",
        groups_claim: str = "groups",
    ) -> None:
        self._issuer = issuer
        self._keys = IssuerKeys(issuer, jwks_url, self._forget_withdrawn)
        self._algorithms = list(algorithms or get_args(Algorithm))
        self._registry = _Registry(algorithms=self._algorithms, strict_check_header=False)
        self._subject_claim = subject_claim
        self._groups_claim = groups_claim
        self._known: dict[bytes, Jwt] = {}

    def knows(self, token: str) -> bool:
        return digest_of(token) in self._known

    async def admit(self, token: str, resource: ProtectedResource, request: Request) -> Jwt:
        """The request ends when the token does."""
        jwt = await self._check(token)
        resource.check_audience(jwt.audiences, request.path)
        jwt.lease.hold(request)
        return jwt

    async def _check(self, token: str) -> Jwt:
        digest = digest_of(token)
        if digest in self._known:
            await self._keys.be_current()
        jwt = self._known.get(digest) or self._remember(digest, await self._read(token))
        if time.time() >= jwt.lease.expires:
            raise invalid_token(_EXPIRED)
        return jwt

    async def _read(self, token: str) -> Jwt:
        """All that can be judged without the keys comes first, so that junk causes no fetch."""
        header, claims, registered = self._parse(token)
        if registered.iss != self._issuer:
            raise invalid_token(f"The token is not from the issuer {self._issuer}.")
        if header["alg"] not in self._algorithms:
            raise invalid_token(f"The token must be signed with {', '.join(self._algorithms)}.")
        if registered.exp <= time.time():
            raise invalid_token(_EXPIRED)
        if registered.nbf > time.time() + _CLOCK_SKEW_SECONDS:
            raise invalid_token("The token is not valid yet. Check the clocks.")
        subject = _claim(claims, self._subject_claim)
        if not (isinstance(subject, str) and subject.isprintable() and subject):
            raise invalid_token(f'The token names no user in its claim "{self._subject_claim}".')
        if len(subject) > _MAX_SUBJECT_LENGTH:
            raise invalid_token(f"Its user's name is over {_MAX_SUBJECT_LENGTH} characters long.")
        await self._keys.be_current()
        if not (key := self._signer(token, header.get("kid"))):
            await self._keys.look_again()
            key = self._signer(token, header.get("kid"))
        if not key:
            raise invalid_token("The token is not signed with a key of its issuer.")
        scopes = claims.get("scope") or claims.get("scp")
        lease = Lease(registered.exp)
        lease.on_expiry = partial(lease.end_streams, invalid_token(_EXPIRED))
        return Jwt(
            subject,
            frozenset(scopes.split() if isinstance(scopes, str) else _texts(scopes)),
            frozenset(_texts(_claim(claims, self._groups_claim))),
            _texts(registered.aud),
            key,
            lease,
        )

    def _parse(self, token: str) -> tuple[dict[str, Any], dict[str, Any], _Registered]:
        if len(token) > MAX_TOKEN_LENGTH:
            raise invalid_token(f"The token is over the limit of {MAX_TOKEN_LENGTH} characters.")
        try:
            signed = jws.extract_compact(token.encode(), registry=self._registry)
            header = msgspec.convert(signed.headers(), dict[str, Any])
            claims = msgspec.json.decode(signed.payload, type=dict[str, Any])
        except (JoseError, ValueError, TypeError, RecursionError):
            raise invalid_token("The token is not a signed JWT.") from None
        try:
            return header, claims, msgspec.convert(claims, _Registered)
        except msgspec.ValidationError as error:
            raise invalid_token(f"The token's claims are not sound: {error}.") from None

    def _signer(self, token: str, kid: object) -> str | None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SecurityWarning)  # That the name "EdDSA" is dated.
            for name, key in self._keys.keys.items():
                if kid is None or key.kid == kid:
                    with suppress(JoseError, ValueError, TypeError):
                        jws.deserialize_compact(token, key, registry=self._registry)
                        return name
        return None

    def _remember(self, digest: bytes, jwt: Jwt) -> Jwt:
        if len(self._known) >= _MAX_REMEMBERED:
            idle = [other for other, known in self._known.items() if not known.lease.holds]
            for other in idle[: _MAX_REMEMBERED // 4]:
                self._known.pop(other).lease.forget_expiry()
        return self._known.setdefault(digest, jwt)

    def _forget_withdrawn(self) -> None:
        for digest, jwt in list(self._known.items()):
            if jwt.key not in self._keys.keys:
                del self._known[digest]
                jwt.lease.end_streams(invalid_token("The issuer has withdrawn the token's key."))

    def end_streams(self, refusal: HttpError) -> None:
        for jwt in self._known.values():
            jwt.lease.end_streams(refusal)


def _claim(claims: dict[str, Any], name: str) -> Any:
    """A name with dots is a path, unless there is a claim of just that name."""
    if name in claims:
        return claims[name]
    found: Any = claims
    for part in name.split("."):
        found = found.get(part) if isinstance(found, dict) else None
    return found


def _texts(value: Any) -> list[str]:
    return [
        item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)
    ]
