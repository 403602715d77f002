"""What an HTTP channel needs of whoever holds its tokens."""

from typing import Literal, Protocol

from msgspec import Struct

from mcpyard.era.outbound.channel import HttpRefusal

Zone = Literal["public", "private", "link-local"]


class Challenge(Struct, frozen=True):
    """A server's demand for a token (401), or for one with more scopes (403)."""

    status: int = 401
    scopes: tuple[str, ...] = ()
    metadata_url: str | None = None
    zone: Zone | None = None  # Where the server was found.
    refused: str | None = None  # The token that the request carried.


class LoginRequired(HttpRefusal):
    """Only a person can get the token that the server wants."""

    def __init__(self, message: str, challenge: Challenge) -> None:
        super().__init__(message, challenge.status)
        self.challenge = challenge


class Authorizer(Protocol):
    async def token(self) -> str | None:
        """For the next request."""

    async def renew(self, challenge: Challenge) -> None:
        """Get a better token without asking anyone, or raise why not."""

    def refusal(self, challenge: Challenge) -> HttpRefusal:
        """The error for a challenge that renewing has not satisfied."""

    async def settle(self) -> None:
        """Let a renewal finish: the refresh token that it has spent is gone."""
