"""The `audit` key."""

from typing import Annotated

from msgspec import Meta, Struct


class AuditSettings(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """The audit log."""

    enabled: Annotated[bool, Meta(description="Keep an audit log.")] = True
    strict: Annotated[
        bool, Meta(description="Commit a record before each call or change, or else refuse it.")
    ] = False
    max_argument_bytes: Annotated[
        int,
        Meta(ge=0, le=1024 * 1024, description="Longer arguments are shortened. 0 keeps none."),
    ] = 8192
    keep_days: Annotated[
        float, Meta(gt=0, le=36500, description="Records older than this are deleted.")
    ] = 90
    max_megabytes: Annotated[
        float, Meta(gt=0, le=1e9, description="Past this size, the oldest records are deleted.")
    ] = 1000
