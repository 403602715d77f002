"""The `models` and `agents` keys."""

from msgspec import Struct


class ModelEntry(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """A language model."""


class AgentEntry(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """A model with instructions, tools and limits."""
