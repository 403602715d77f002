"""A server's `oauth` key."""

from msgspec import Struct


class OAuthSettings(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """How the hub signs in to a remote server."""
