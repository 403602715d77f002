"""The users of a hub's identity provider, and what the `auth` key grants them."""

from collections.abc import Iterable
from functools import lru_cache

from mcpyard.auth.bearer import insufficient, invalid_token
from mcpyard.auth.jwts import JwtVerifier
from mcpyard.auth.resource import ProtectedResource
from mcpyard.config.auth import EVERYTHING, AuthGrant, AuthSettings
from mcpyard.core.caller import Identity
from mcpyard.transport.http.asgi import Request


class IdentityProvider:
    def __init__(self, settings: AuthSettings, origin: str) -> None:
        self.settings = settings
        grants = settings.grants
        ordinary = _scopes_of(grant for grant in grants if not grant.admin)
        first_asked = ordinary if settings.scopes is None else settings.scopes
        url = settings.resource or f"{origin}/mcp"
        self.resource = ProtectedResource(url, settings.issuer, first_asked, settings.audience)
        # The same for every bundle, or a refusal would tell which of them exist.
        self.scope_for_bundles = " ".join(dict.fromkeys([*first_asked, *ordinary]))
        self.scope_for_admin = " ".join(_scopes_of(grant for grant in grants if grant.admin)[:1])
        self._identity = lru_cache(maxsize=1024)(self._work_out)
        s = settings
        self._jwts = JwtVerifier(
            s.issuer, s.jwks_url, s.algorithms, s.subject_claim, s.groups_claim
        )

    def knows(self, token: str) -> bool:
        return self._jwts.knows(token)

    async def check(self, token: str, request: Request) -> Identity:
        jwt = await self._jwts.admit(token, self.resource, request)
        identity = self._identity(jwt.principal, jwt.subject, jwt.scopes, jwt.groups)
        if identity is None:
            request.identity = Identity(jwt.principal, granted=frozenset())
            reason = "None of this token's scopes and groups is granted anything on this hub."
            raise insufficient(f"{reason} Ask its administrator.", self.scope_for_bundles)
        return identity

    def _work_out(
        self, principal: str, subject: str, scopes: frozenset[str], groups: frozenset[str]
    ) -> Identity | None:
        met = [
            grant
            for grant in self.settings.grants
            if (grant.scope is None or grant.scope in scopes)
            and (grant.group is None or grant.group in groups)
            and grant.subject in (None, subject)
        ]
        if not met:
            return None
        bundles = frozenset(bundle for grant in met for bundle in grant.bundles)
        granted = None if EVERYTHING in bundles else bundles
        return Identity(principal, granted=granted, scopes=scopes, admin=any(g.admin for g in met))

    def retire(self) -> None:
        """Streams are opened again by their clients, and are then judged by the new settings."""
        if "_jwts" in vars(self):
            self._jwts.end_streams(invalid_token("The hub's access rules have changed."))


def _scopes_of(grants: Iterable[AuthGrant]) -> list[str]:
    return [grant.scope for grant in grants if grant.scope]
