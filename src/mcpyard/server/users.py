"""What an author writes to say who may use a server over HTTP."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence

from msgspec import Struct


class User(Struct, frozen=True):
    """Whom a token stands for. The name becomes `Caller.principal`."""

    name: str
    scopes: Collection[str] = ()

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name) or isinstance(self.scopes, str):
            raise TypeError('A User has a name and a list of scopes: User("ana", ["read"]).')


Check = Callable[[str], str | User | Awaitable[str | User | None] | None]
"""Takes a bearer token, and gives its user, or None if it is not good."""


class Issuer:
    """An OAuth identity provider whose access tokens a server accepts.

    Args:
        url: The provider's URL, exactly as in its tokens.
        resource: The URL of /mcp as clients know it, and so the audience of their tokens.
            `run` defaults to the address that it listens on.
        scopes: What clients are told to ask for. A token must have all of them.
        audience: Another `aud` that means this server.
        jwks_url: Where the provider's keys are. By default that is discovered.
        check: For a provider whose tokens are not JWTs, a function that checks them instead.
    """

    def __init__(
        self,
        url: str,
        *,
        resource: str | None = None,
        scopes: Sequence[str] = (),
        audience: str | None = None,
        jwks_url: str | None = None,
        check: Check | None = None,
    ) -> None:
        from mcpyard.config.sections import fault_in

        scopes = scopes.split() if isinstance(scopes, str) else list(scopes)
        if fault := fault_in(url, resource, jwks_url, scopes):
            raise ValueError(f"In Issuer, {fault}")
        if check and (audience or jwks_url):
            raise ValueError("With check=, it is that function that must check the audience.")
        self.url = url
        self.resource = resource
        self.scopes = scopes
        self.audience = audience
        self.jwks_url = jwks_url
        self.check = check


Auth = Issuer | Mapping[str, str | User] | Check


def checked_auth(auth: Auth | None) -> Auth | None:
    if isinstance(auth, Mapping):
        if not all(isinstance(t, str) and t.isascii() and t.split() == [t] for t in auth):
            raise ValueError("Each token must be one word of ASCII. Is a variable unset?")
        if not all(user and isinstance(user, str | User) for user in auth.values()):
            raise TypeError("Each token must map to a name or a User.")
    elif not (auth is None or isinstance(auth, Issuer) or callable(auth)):
        raise TypeError("auth is an Issuer, a dict from tokens to names, or a checking function.")
    return auth
