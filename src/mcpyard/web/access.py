"""Who is calling the hub: its owner, a named token, or a user of the identity provider."""

import hmac

from mcpyard.auth.bearer import Denied, bearer_token, insufficient, invalid_token
from mcpyard.auth.named import PREFIX, NamedTokens
from mcpyard.auth.owner import TOKEN_VARIABLE, as_owner
from mcpyard.core.call import Identity
from mcpyard.hub.hub import Hub
from mcpyard.store.tokens import TOKENS, Tokens
from mcpyard.transport.http.asgi import Request

_REMEDY = (
    "Send the header `Authorization: Bearer TOKEN`. The user who runs the hub gets theirs with "
    f"`mcpyard token` (or sets {TOKEN_VARIABLE}), and makes others with `mcpyard token create`."
)


class Access:
    def __init__(self, hub: Hub, owner_token: str) -> None:
        self._hub = hub
        self._owner_token = owner_token.encode()
        self._named = NamedTokens(Tokens(hub.database).grants, lambda principal: None)
        hub.changes.on(TOKENS, self._named.refresh)

    async def identify(self, request: Request) -> Identity:
        token = bearer_token(request)
        if token is None:
            raise Denied(401, f"This hub needs a token. {_REMEDY}")
        if hmac.compare_digest(token.encode(), self._owner_token):
            return as_owner(request, admin=True)
        if token.startswith(PREFIX) and (identity := await self._named.check(token, request)):
            return identity
        raise invalid_token(f"That is not a token of this hub, or it was revoked. {_REMEDY}")

    async def identify_if_able(self, request: Request) -> Identity:
        """For endpoints that are left open. A token that is sent all the same still counts."""
        if bearer_token(request) is None:
            return as_owner(request, admin=False)
        return await self.identify(request)

    def require_admin(self, identity: Identity) -> None:
        if not identity.admin:
            raise insufficient(
                "This needs an administrator's token: `mcpyard token create --admin`."
            )

    async def close(self) -> None:
        await self._named.close()
