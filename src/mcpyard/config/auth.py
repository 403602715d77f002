"""The `auth` key."""

from msgspec import Struct


class AuthSettings(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """The identity provider whose tokens the hub accepts."""
