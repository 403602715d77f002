"""Named tokens."""

from mcpyard.app.runtime import Runtime
from mcpyard.core.caller import Identity
from mcpyard.store.tokens import NewToken, Token, TokenRequest, Tokens
from mcpyard.web.routes import ApiRoute


def token_routes(hub: Runtime) -> list[ApiRoute]:
    tokens = Tokens(hub.database)

    async def list_tokens() -> list[Token]:
        """List the named tokens, without their secrets."""
        return await tokens.all()

    async def create_token(body: TokenRequest) -> NewToken:
        """Create a named token. Only this reply has its secret."""
        return await tokens.create(body, hub.config.settings.bundles)

    async def revoke_token(name: str, caller: Identity) -> Token:
        """Revoke a token, and end its sessions, streams and calls."""
        revoked = await tokens.revoke(name)
        if name != caller.principal:  # That would cut off this very reply. It follows in a moment.
            await hub.changes.catch_up()
        return revoked

    return [
        ApiRoute("GET", "/api/tokens", list_tokens),
        ApiRoute("POST", "/api/tokens", create_token),
        ApiRoute("DELETE", "/api/tokens/{name}", revoke_token),
    ]
