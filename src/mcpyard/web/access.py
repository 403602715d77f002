"""Who is calling the hub: its owner, a named token, or a user of the identity provider."""

import hmac
import logging

from mcpyard.auth.bearer import Denied, bearer_token, insufficient, invalid_token
from mcpyard.auth.named import PREFIX, NamedTokens
from mcpyard.auth.owner import TOKEN_VARIABLE, as_owner
from mcpyard.auth.provider import Provider
from mcpyard.config.auth import EVERYTHING
from mcpyard.core.call import Identity
from mcpyard.hub.hub import Hub
from mcpyard.store.tokens import TOKENS, Tokens
from mcpyard.transport.http.asgi import Refused, Request
from mcpyard.transport.http.guard import SiteGuard
from mcpyard.wire.errors import MCPError

log = logging.getLogger("mcpyard")

_REMEDY = (
    "Send the header `Authorization: Bearer TOKEN`. The user who runs the hub gets theirs with "
    f"`mcpyard token` (or sets {TOKEN_VARIABLE}), and makes others with `mcpyard token create`."
)


def admit_newcomer(hub: Hub) -> None:
    """A hub that has lost a shared database may be out of date, and another may not be."""
    if hub.database.is_shared and hub.database.fault:
        reason = "The hub cannot reach its database, and lets nobody new in. See the hub's log."
        raise Refused(503, reason, headers=[(b"retry-after", b"2")])


class Access:
    def __init__(self, hub: Hub, owner_token: str, origin: str, guard: SiteGuard) -> None:
        self.provider: Provider | None = None
        self._hub = hub
        self._owner_token = owner_token.encode()
        self._origin = origin
        self._guard = guard
        self._named = NamedTokens(Tokens(hub.database).grants, hub.dismiss)
        self._follow_settings()
        hub.changes.on(TOKENS, self._named.refresh)
        hub.on_reconfigure.append(self._reconfigure)

    async def _reconfigure(self) -> None:
        self._follow_settings()

    def _follow_settings(self) -> None:
        settings, before = self._hub.config.settings, self.provider
        if settings.auth == (before and before.settings):
            return
        self.provider = Provider(settings.auth, self._origin) if settings.auth else None
        self._guard.set_public_host(self.provider.resource.host if self.provider else None)
        if before:
            before.retire()
        named = {
            name for g in (settings.auth.grants if settings.auth else ()) for name in g.bundles
        }
        for name in sorted(named - {EVERYTHING, *settings.bundles}):
            log.warning('"auth" grants the bundle "%s", but there is none of that name.', name)

    async def identify(self, request: Request) -> Identity:
        token = bearer_token(request)
        if token is None:
            remedy = "Sign in with OAuth, or send a token of its own." if self.provider else _REMEDY
            raise Denied(401, f"This hub needs a token. {remedy}")
        identity = None
        if hmac.compare_digest(token.encode(), self._owner_token):
            identity = as_owner(request, admin=True)
        elif token.startswith(PREFIX):
            if self._hub.database.fault and not self._named.knows(token):
                admit_newcomer(self._hub)
            identity = await self._named.check(token, request)
        elif provider := self.provider:
            if self._hub.database.fault and not provider.knows(token):
                admit_newcomer(self._hub)
            identity = await provider.check(token, request)
            if provider is not self.provider:
                raise Refused(503, "The hub's access rules have just changed. Try again.")
        if identity is None:
            raise invalid_token(f"That is not a token of this hub, or it was revoked. {_REMEDY}")
        request.identity = identity
        return identity

    async def identify_if_able(self, request: Request) -> Identity:
        """For endpoints that are left open. A token that is sent all the same still counts."""
        if bearer_token(request) is None:
            return as_owner(request, admin=False)
        return await self.identify(request)

    def require_admin(self, identity: Identity) -> None:
        if not identity.admin:
            reason = "This needs an administrator's token, as from `mcpyard token create --admin`."
            raise insufficient(reason, self.provider.scope_for_admin if self.provider else None)

    def require_bundle(self, identity: Identity, bundle: str) -> None:
        """A caller with a grant gets the same answer for another's bundle as for none at all."""
        granted = identity.granted
        if granted is not None and bundle not in granted:
            own = ", ".join(sorted(granted)) or "none"
            reason = f"This token is not for that bundle. Its bundles are: {own}."
            raise insufficient(reason, self.provider.scope_for_bundles if self.provider else None)
        try:
            self._hub.bundle(bundle)
        except MCPError as error:
            gone = f"The hub has no bundle {bundle!r} now. Tell its administrator."
            raise Refused(404, error if granted is None else gone) from None

    async def close(self) -> None:
        await self._named.close()
