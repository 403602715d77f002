"""What is indexed of a tool."""

import hashlib
import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from msgspec import Struct

from mcpyard.hub.finding import Searchable
from mcpyard.search.words import spelled_out, words
from mcpyard.wire.methods import SEPARATOR
from mcpyard.wire.text import well_formed

MAX_TOOLS = 50_000  # Held at once, over all callers.
_KEYWORD_CHARACTERS = 8000
_SUMMARY_CHARACTERS = 1000


class ToolDocument(Struct, frozen=True):
    key: bytes  # A digest of the rest.
    keywords: str  # With a space between each two.
    label: str  # The name in plain words.
    summary: str


@lru_cache(MAX_TOOLS)
def document_of(tool: Searchable) -> ToolDocument:
    definition = _object(json.loads(tool.definition.decode(errors="replace")))
    server, label = spelled_out(tool.server), spelled_out(tool.own_name)
    title = _text(definition.get("title") or _object(definition.get("annotations")).get("title"))
    about = " ".join([title, _text(definition.get("description")), *_parameters(definition)])
    about = " ".join(about[:_KEYWORD_CHARACTERS].split())
    # A name says more than any other words, so it counts three times: once as the user renamed it.
    listed_as = spelled_out(tool.name.split(SEPARATOR, 1)[-1])
    keywords = " ".join(words(f"{tool.server} {label} {label} {listed_as} {about}"))
    label = well_formed(label[:_SUMMARY_CHARACTERS])
    summary = well_formed(f"{server} {label}: {about}"[:_SUMMARY_CHARACTERS])
    return ToolDocument(digest(keywords, label, summary), keywords, label, summary)


def digest(*texts: str) -> bytes:
    return hashlib.sha256(json.dumps(texts).encode()).digest()[:16]


def _parameters(definition: dict[str, Any]) -> Iterator[str]:
    for name, schema in _object(_object(definition.get("inputSchema")).get("properties")).items():
        yield spelled_out(name)
        yield _text(_object(schema).get("description"))
        if isinstance(choices := _object(schema).get("enum"), list):
            yield from map(_text, choices)


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""
