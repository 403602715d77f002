"""Letting in the callers of an HTTP endpoint by their bearer tokens, for a server or a hub."""

from collections.abc import Coroutine
from typing import Any, Protocol

from mcpyard.auth.bearer import AccessDenied, bearer_token, invalid_token
from mcpyard.auth.resource import WELL_KNOWN, ProtectedResource
from mcpyard.core.caller import Identity
from mcpyard.transport.http.app import McpApp
from mcpyard.transport.http.asgi import HttpError, Request
from mcpyard.transport.http.endpoint import Endpoint
from mcpyard.transport.http.guard import SiteGuard


class TokenCheck(Protocol):
    @property
    def resource(self) -> ProtectedResource | None:
        """Set if clients may sign in with OAuth."""

    def advice(self, *, has_token: bool) -> str:
        """For a caller who has no token, or an unknown one."""

    async def check(self, token: str, request: Request) -> Identity | None:
        """None for a token that it does not know. It raises `HttpError` to say more."""


class ProtectedApp(McpApp):
    def __init__(self, endpoint: Endpoint, guard: SiteGuard, tokens: TokenCheck) -> None:
        super().__init__(endpoint, guard, self.identify)
        self._tokens = tokens

    async def identify(self, request: Request) -> Identity:
        if not (token := bearer_token(request)):
            raise AccessDenied(401, self._tokens.advice(has_token=False))
        if (identity := await self._tokens.check(token, request)) is None:
            raise invalid_token(self._tokens.advice(has_token=True))
        request.identity = identity
        return identity

    def route(self, request: Request, path: str) -> Coroutine[Any, Any, None]:
        # It is either below the mount point, or part of it.
        if WELL_KNOWN in request.scope["path"] and (resource := self._tokens.resource):
            return resource.describe(request)
        return super().route(request, path)

    async def refuse(self, request: Request, refusal: HttpError) -> None:
        if resource := self._tokens.resource:
            refusal = resource.challenge(refusal, request.path)
        await self._send_refusal(request, refusal)

    async def _send_refusal(self, request: Request, refusal: HttpError) -> None:
        await super().refuse(request, refusal)
