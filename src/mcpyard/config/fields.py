"""What the keys of several sections have in common."""

from typing import Annotated

from msgspec import Meta

Seconds = Annotated[float, Meta(gt=0, le=365 * 24 * 3600)]
Patterns = Annotated[list[Annotated[str, Meta(max_length=1024)]], Meta(max_length=4096)]


def about(description: str) -> Meta:
    """Editors show the description, by way of the JSON Schema."""
    return Meta(description=description)
