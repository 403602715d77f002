"""Who is calling a server over HTTP."""

import inspect
import logging
from collections.abc import Iterable, Mapping

from mcpyard.auth.bearer import Denied, bearer_token, insufficient, invalid_token
from mcpyard.auth.named import digest_of
from mcpyard.auth.resource import WELL_KNOWN, ProtectedResource
from mcpyard.core.call import Identity
from mcpyard.server.threads import in_thread
from mcpyard.server.users import Auth, Check, Issuer, User
from mcpyard.transport.http.app import Authenticate, McpApp
from mcpyard.transport.http.asgi import Refused, Request
from mcpyard.transport.http.endpoint import Endpoint
from mcpyard.transport.http.guard import SiteGuard

log = logging.getLogger("mcpyard")

_ANONYMOUS = Identity("anonymous")


def guarded_app(
    endpoint: Endpoint, allowed_hosts: Iterable[str], auth: Auth | None, origin: str | None = None
) -> McpApp:
    """`origin` is known only if it is we who listen."""
    guard = SiteGuard(allowed_hosts, "If it is yours, add it to the server's allowed hosts.")
    if auth is None:
        return McpApp(endpoint, guard, _from_application)
    if isinstance(auth, Issuer):
        return _OAuthApp(endpoint, guard, auth, origin)
    return McpApp(
        endpoint, guard, _asking(_looking_up(auth) if isinstance(auth, Mapping) else auth)
    )


async def _from_application(request: Request) -> Identity:
    """The caller is whoever the surrounding application's authentication found."""
    user = request.scope.get("user")
    if user and isinstance(user, str | User):
        return _identity(user)
    if user is None or not getattr(user, "is_authenticated", False):
        return _ANONYMOUS
    try:
        name = user.identity
    except (AttributeError, NotImplementedError):
        name = user.display_name
    return Identity(str(name), scopes=frozenset(getattr(request.scope.get("auth"), "scopes", ())))


def _identity(user: str | User) -> Identity:
    if isinstance(user, User):
        return Identity(user.name, scopes=frozenset(user.scopes))
    if not isinstance(user, str):
        raise TypeError(f"It must return a name, a User or None, and not {type(user).__name__}.")
    return Identity(user)


def _token_of(request: Request) -> str:
    if token := bearer_token(request):
        return token
    raise Denied(401, "This server needs a token, in the header `Authorization: Bearer TOKEN`.")


def _looking_up(tokens: Mapping[str, str | User]) -> Check:
    """By hash, so that the time taken says nothing of the tokens."""
    users = {digest_of(token): user for token, user in tokens.items()}

    async def check(token: str) -> str | User | None:
        return users.get(digest_of(token))

    return check


def _asking(check: Check) -> Authenticate:
    is_async = inspect.iscoroutinefunction(check)

    async def authenticate(request: Request) -> Identity:
        token = _token_of(request)
        try:
            found = check(token) if is_async else await in_thread(lambda: check(token))
            if user := (await found if inspect.isawaitable(found) else found):
                return _identity(user)
        except Exception as error:
            # Not its traceback, nor its text as it stands: either may quote the token.
            log.error("Checking a token failed: %s", repr(error).replace(token, "***"))
            raise Refused(503, "The token could not be checked. See the server's log.") from None
        raise invalid_token("That token is not good for this server.")

    return authenticate


class _OAuthApp(McpApp):
    def __init__(
        self, endpoint: Endpoint, guard: SiteGuard, issuer: Issuer, origin: str | None
    ) -> None:
        if not (issuer.resource or origin):
            raise ValueError('To mount it, give its URL: Issuer(resource="https://HOST/PATH/mcp").')
        super().__init__(endpoint, guard, self._admit)
        url = issuer.resource or f"{origin}/mcp"
        self._resource = ProtectedResource(url, issuer.url, issuer.scopes, issuer.audience)
        self._scopes = issuer.scopes
        self._identify = _asking(issuer.check) if issuer.check else self._verifying(issuer)
        guard.set_public_host(self._resource.host)

    def _verifying(self, issuer: Issuer) -> Authenticate:
        from mcpyard.auth.jwts import Jwts

        jwts = Jwts(issuer.url, issuer.jwks_url)

        async def authenticate(request: Request) -> Identity:
            jwt = await jwts.check(_token_of(request))
            self._resource.check_audience(jwt.audiences, request.path)
            jwt.lease.hold(request)
            return Identity(jwt.principal, scopes=jwt.scopes)

        return authenticate

    async def _admit(self, request: Request) -> Identity:
        identity = await self._identify(request)
        if not identity.scopes.issuperset(self._scopes):
            needed = " ".join(self._scopes)
            raise insufficient(f"The token needs these scopes: {needed}.", needed)
        return identity

    async def route(self, request: Request, path: str) -> None:
        if WELL_KNOWN in request.scope["path"]:  # Either below the mount point, or part of it.
            await self._resource.describe(request)
        else:
            await super().route(request, path)

    async def refuse(self, request: Request, refusal: Refused) -> None:
        await super().refuse(request, self._resource.challenge(refusal, request.path))
