"""A server's `sandbox` key."""

from msgspec import Struct


class Sandbox(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """What a stdio server may reach."""
