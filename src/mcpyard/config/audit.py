"""The `audit` key."""

from msgspec import Struct


class AuditSettings(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """The audit log."""
