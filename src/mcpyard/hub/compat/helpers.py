"""The hub's own tools, which a client's profile can add to its list."""

from typing import Any

from msgspec.structs import replace

from mcpyard.config.model import ClientProfile
from mcpyard.core.call import Call, Handler, Outcome, result_of
from mcpyard.hub.compat.arguments import ArgumentCheck
from mcpyard.hub.compat.handles import WAIT_FOR_RESULT
from mcpyard.hub.compat.previews import READ_RESULT
from mcpyard.wire import methods
from mcpyard.wire.fields import Fields, encode, field

LIST_RESOURCES = "hub__list_resources"
READ_RESOURCE = "hub__read_resource"
LIST_PROMPTS = "hub__list_prompts"
GET_PROMPT = "hub__get_prompt"

_TEXT = {"type": "string"}


def _tool(name: str, description: str, required: int = 0, /, **properties: Any) -> Fields:
    schema = {"type": "object", "properties": properties, "required": list(properties)[:required]}
    hints = {"readOnlyHint": True}
    return {"name": name, "description": description, "inputSchema": schema, "annotations": hints}


_DEFINITIONS = {
    "preview_bytes": [
        _tool(
            READ_RESULT,
            "Read more of a result that was cut short.",
            1,
            id=_TEXT,
            offset={"type": "integer", "minimum": 0},
        )
    ],
    "handle_after": [
        _tool(
            WAIT_FOR_RESULT, "Wait for the result of a tool that is still running.", 1, handle=_TEXT
        )
    ],
    "resources_as_tools": [
        _tool(LIST_RESOURCES, "List the resources, and templates of URIs, that can be read."),
        _tool(READ_RESOURCE, "Read a resource.", 1, uri=_TEXT),
    ],
    "prompts_as_tools": [
        _tool(LIST_PROMPTS, "List the prompts, with their arguments."),
        _tool(
            GET_PROMPT,
            "Get the text of a prompt.",
            1,
            name=_TEXT,
            arguments={"type": "object", "additionalProperties": _TEXT},
        ),
    ],
}
CHECKS = {t["name"]: ArgumentCheck(t["inputSchema"]) for ts in _DEFINITIONS.values() for t in ts}


def helpers_for(profile: ClientProfile) -> dict[str, Fields]:
    chosen = (tools for option, tools in _DEFINITIONS.items() if getattr(profile, option))
    return {tool["name"]: tool for tools in chosen for tool in tools}


async def browse(handler: Handler, call: Call, name: str, arguments: Fields) -> Outcome:
    """Answer one of the tools that stand in for resources and prompts."""
    if name in (LIST_RESOURCES, LIST_PROMPTS):
        kinds = (
            [methods.PROMPTS] if name == LIST_PROMPTS else [methods.RESOURCES, methods.TEMPLATES]
        )
        pages = {k.key: await result_of(handler, Call(k.method, {}, call.caller)) for k in kinds}
        return {
            "content": [_text(encode({key: page[key] for key, page in pages.items()}).decode())]
        }
    method = methods.READ_RESOURCE if name == READ_RESOURCE else methods.GET_PROMPT
    if call.exchange:
        call.exchange.stands_for = method
    outcome = await handler(replace(call, method=method, params=arguments, param_headers=None))
    if not isinstance(outcome, dict):
        return outcome
    if name == READ_RESOURCE:
        return {"content": list(map(_as_block, field(outcome, "contents", list[Fields], [])))}
    messages = field(outcome, "messages", list[Fields], [])
    blocks = (
        [_text(f"[{m.get('role')}]"), m.get("content")][len(messages) == 1 :] for m in messages
    )
    return {"content": [block for pair in blocks for block in pair]}


def _text(text: str) -> Fields:
    return {"type": "text", "text": text}


def _as_block(part: Fields) -> Fields:
    """A client with only tools may not know embedded resources either."""
    if "text" in part:
        return _text(part["text"])
    if str(part.get("mimeType")).startswith("image/"):
        return {"type": "image", "data": part.get("blob"), "mimeType": part["mimeType"]}
    return {"type": "resource", "resource": part}
