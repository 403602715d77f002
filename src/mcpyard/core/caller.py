"""Who makes a call."""

from typing import Any

from msgspec import Struct


class Identity(Struct, frozen=True):
    """What the transport established about a caller."""

    principal: str
    local: bool = False  # On this machine and the owner's, so trusted with roots and a project.
    project: str | None = None
    bundle: str | None = None  # The part of a hub that it came in by.
    granted: frozenset[str] | None = None  # The bundles that it may use. None for everything.
    scopes: frozenset[str] = frozenset()  # Of its OAuth token.
    admin: bool = False


OWNER = Identity("owner", local=True)


class Caller(Struct, frozen=True):
    identity: Identity = OWNER
    capabilities: dict[str, Any] = {}
    info: dict[str, Any] | None = None  # The client's own, unverified, name and version.
    roots: tuple[tuple[str, str | None], ...] = ()  # URI and name, where known ahead of the call.

    @property
    def principal(self) -> str:
        return self.identity.principal

    @property
    def scopes(self) -> frozenset[str]:
        return self.identity.scopes

    def has_extension(self, name: str) -> bool:
        extensions = self.capabilities.get("extensions")
        return isinstance(extensions, dict) and name in extensions
