"""The `registry` key."""

from typing import Annotated

from msgspec import Meta, Struct


class RegistrySettings(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """The hub's catalogue of available servers."""

    public_reads: Annotated[bool, Meta(description="Reading the registry needs no token.")] = False
