"""The `monitor` key."""

from msgspec import Struct


class MonitorSettings(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """What is kept of the traffic, and where it is reported."""
