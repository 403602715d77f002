"""Rewriting results for a client whose revision lacks something that they use.

Old schemas allow unknown fields, so only what a client would reject or miss is touched, and a
payload is decoded only when a search of its bytes finds such a thing.
"""

import re
from functools import lru_cache
from typing import Any

from msgspec import Raw

from mcpyard.core.call import Result
from mcpyard.era.revisions import Revision
from mcpyard.era.vocabulary import STATELESS_ONLY_FIELDS
from mcpyard.wire.fields import Fields, RawFields, as_raw, encode, field, plain
from mcpyard.wire.methods import CALL_TOOL, GET_PROMPT, TOOLS

_NEWER_BLOCK = re.compile(rb'"(?:audio|resource_link)"')
_OBJECT = re.compile(rb"\{|null")


def downgrade_result(revision: Revision, method: str, result: Result) -> Result:
    result = result.copy()
    for key in STATELESS_ONLY_FIELDS:
        result.pop(key, None)
    if method == CALL_TOOL:
        if "structuredContent" in result:
            _downgrade_structured(revision, result)
        if _has_newer_block(revision, result, "content"):
            blocks = field(result, "content", list[Any], [])
            result["content"] = [downgrade_block(revision, block) for block in blocks]
    elif method == GET_PROMPT and _has_newer_block(revision, result, "messages"):
        result["messages"] = [
            message | {"content": downgrade_block(revision, message.get("content"))}
            for message in field(result, "messages", list[Fields], [])
        ]
    elif method == TOOLS.method and TOOLS.key in result:
        tools = bytes(as_raw(result[TOOLS.key]))
        if b'"outputSchema"' in tools:
            result[TOOLS.key] = _without_unusable_schemas(tools, revision.structured_objects)
    return result


def _has_newer_block(revision: Revision, result: Result, key: str) -> bool:
    if revision.resource_links:
        return False
    return _NEWER_BLOCK.search(memoryview(as_raw(result.get(key)))) is not None


def _downgrade_structured(revision: Revision, result: Result) -> None:
    value = as_raw(result["structuredContent"])
    if revision.structured_objects and _OBJECT.match(memoryview(value)):
        if len(value) == len(b"null") and bytes(value) == b"null":
            del result["structuredContent"]
        return
    del result["structuredContent"]
    blocks = field(result, "content", list[RawFields], [])
    if not any(field(block, "type", str) == "text" for block in blocks):
        result["content"] = [*blocks, {"type": "text", "text": bytes(value).decode()}]


@lru_cache(maxsize=8)
def _without_unusable_schemas(tools: bytes, objects_allowed: bool) -> Raw:
    """An output schema promises structured content, so it goes where that content would go."""
    kept = field({"tools": Raw(tools)}, "tools", list[RawFields], [])
    for tool in kept:
        schema = plain(tool.get("outputSchema"))
        if not (objects_allowed and isinstance(schema, dict) and schema.get("type") == "object"):
            tool.pop("outputSchema", None)
    return Raw(encode(kept))


def downgrade_block(revision: Revision, block: Any) -> Any:
    kind = block.get("type") if isinstance(block, dict) else None
    if kind == "audio" and not revision.audio:
        clip = {"uri": "audio:clip", "mimeType": block.get("mimeType"), "blob": block.get("data")}
        replacement: Fields = {"type": "resource", "resource": clip}
    elif kind == "resource_link" and not revision.resource_links:
        text = f"Resource {block.get('name')}: {block.get('uri')}\n{block.get('description') or ''}"
        replacement = {"type": "text", "text": text.strip()}
    else:
        return block
    return replacement | {key: block[key] for key in ("annotations", "_meta") if key in block}
