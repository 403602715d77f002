"""The `monitor` key."""

from typing import Annotated

from msgspec import Meta, Struct


class MonitorSettings(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """What is kept of the traffic, and where it is reported."""

    capture: Annotated[
        bool, Meta(description="Keep recent messages in memory, for the inspector and `trace`.")
    ] = True
    capture_megabytes: Annotated[
        int, Meta(ge=1, le=4096, description="The memory that captured messages may take.")
    ] = 32
    otlp_endpoint: Annotated[
        Annotated[str, Meta(pattern=r"^https?://\S+$")] | None,
        Meta(description="The address of an OpenTelemetry collector that takes OTLP over HTTP."),
    ] = None
