"""The content of A2A messages, as the text that agents here work with."""

import json
from collections.abc import Iterable

from a2a.types import Part
from google.protobuf.json_format import MessageToDict  # type: ignore[import-untyped]

DEPTH = "mcpyard/depth"  # In a request's metadata. Whoever sends it can only narrow their own run.


def text_of(part: Part) -> str | None:
    """None for a file that is not text."""
    match part.WhichOneof("content"):
        case "text":
            return part.text
        case "data":
            return json.dumps(MessageToDict(part.data), ensure_ascii=False)
        case "url":
            return part.url  # It is passed on, and never fetched.
        case "raw" if part.media_type.startswith(("text/", "application/json")):
            return part.raw.decode(errors="replace")
    return None


def all_text(parts: Iterable[Part]) -> str:
    texts = ((text_of(part), part) for part in parts)
    return "\n".join(
        f"[A file: {p.filename or p.media_type}]" if t is None else t for t, p in texts
    )
