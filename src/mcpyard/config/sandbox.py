"""A server's `sandbox` key."""

from typing import Annotated

from msgspec import Meta, Struct


class Sandbox(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """What a stdio server may reach. Relative paths start at its working directory."""

    read: Annotated[list[str], Meta(description="Files and folders that it may read.")] = []
    write: Annotated[list[str], Meta(description="Files and folders that it may also change.")] = []
    network: Annotated[bool, Meta(description="It may use this machine's network.")] = False
    max_memory_mb: Annotated[
        Annotated[int, Meta(ge=16, le=1 << 24)] | None,
        Meta(description="The most memory, in MiB, for all its processes and temporary files."),
    ] = None
    max_processes: Annotated[
        Annotated[int, Meta(ge=1, le=1 << 20)] | None,
        Meta(description="The most processes and threads at once."),
    ] = None
