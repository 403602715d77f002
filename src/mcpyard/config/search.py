"""The `search` key: where embeddings come from."""

from msgspec import Struct


class SearchSettings(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """How tools are found by meaning."""
