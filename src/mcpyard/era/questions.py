"""Questions and answers, fitted to the revision of whoever reads them."""

import os
from typing import Any

from msgspec.structs import replace

from mcpyard.core.call import Call, Handler, InputRequired, Outcome, Question
from mcpyard.core.questions import supports
from mcpyard.era.revisions import Revision
from mcpyard.era.vocabulary import URL_REQUIRED
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import Fields, field, plain
from mcpyard.wire.methods import ELICIT, MAY_ASK, SAMPLE

_URL_KEY = "url-required-"


def usable_capabilities(revision: Revision, declared: dict[str, Any]) -> dict[str, Any]:
    """The client capabilities that mean something in this revision."""
    usable = declared.copy()
    if not revision.forms:
        usable.pop("elicitation", None)
    if not revision.rich_questions:
        usable |= {name: {} for name in ("elicitation", "sampling") if name in usable}
    return usable


def pushed_params(revision: Revision, question: Question) -> Fields:
    """The parameters of the request that puts this question to a client with a session."""
    params = question.params
    if question.method == ELICIT and field(params, "mode", str) == "url":
        return {"elicitationId": os.urandom(16).hex(), **params}
    if revision.rich_questions:
        return params
    if question.method == ELICIT:
        schema = field(params, "requestedSchema", dict, {})
        properties = {name: _simple_property(p) for name, p in _properties(question).items()}
        return params | {"requestedSchema": schema | {"properties": properties}}
    if question.method == SAMPLE:
        messages = [
            message | {"content": _sampling_block(revision, block)}
            for message in field(params, "messages", list[Fields], [])
            for block in _as_list(message.get("content"))
        ]
        return params | {"messages": messages}
    return params


def _properties(question: Question) -> dict[str, Fields]:
    schema = field(question.params, "requestedSchema", dict, {})
    return field(schema, "properties", dict[str, Fields], {})


def _options(schema: Fields) -> dict[str, str]:
    """Each choice's value, with its title."""
    titled = field(schema, "oneOf", list[Fields]) or field(schema, "anyOf", list[Fields], [])
    options = {str(o.get("const")): str(o.get("title", o.get("const"))) for o in titled}
    return options or {value: value for value in field(schema, "enum", list[str], [])}


def _simple_property(schema: Fields) -> Fields:
    if schema.get("type") == "array":
        choices = ", ".join(_options(field(schema, "items", dict, {})))
        hint = f"{schema.get('description', '')} Separate with commas any of: {choices}".strip()
        titled = {"title": schema["title"]} if "title" in schema else {}
        return {"type": "string", "description": hint, **titled}
    if "oneOf" in schema:
        options = _options(schema)
        rest = {key: value for key, value in schema.items() if key != "oneOf"}
        return rest | {"enum": list(options), "enumNames": list(options.values())}
    return schema


def upgrade_answer(revision: Revision, question: Question, answer: Fields) -> Fields:
    """Undo `pushed_params`: choices typed as one text become a list again."""
    if revision.rich_questions or question.method != ELICIT:
        return answer
    content = field(answer, "content", dict, {})
    lists = {
        name: [choice.strip() for choice in content[name].split(",") if choice.strip()]
        for name, schema in _properties(question).items()
        if schema.get("type") == "array" and isinstance(content.get(name), str)
    }
    return answer | {"content": content | lists} if lists else answer


def downgrade_answer(revision: Revision, question: Question, answer: Fields) -> Fields:
    """Older servers take one block of sampled content."""
    if revision.rich_questions or question.method != SAMPLE:
        return answer
    blocks = [_sampling_block(revision, b) for b in _as_list(plain(answer.get("content")))]
    if len(blocks) == 1:
        return answer | {"content": blocks[0]}
    texts = (str(b["text"]) for b in blocks if isinstance(b, dict) and "text" in b)
    return answer | {"content": {"type": "text", "text": "\n".join(texts)}}


def _as_list(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _sampling_block(revision: Revision, block: Any) -> Any:
    if not revision.audio and isinstance(block, dict) and block.get("type") == "audio":
        return {"type": "text", "text": f"[Audio, which MCP {revision.name} cannot carry]"}
    return block


async def asking_for_urls(handler: Handler, call: Call) -> Outcome:
    """Make a call, and turn an old server's "visit this page first" error into a question."""
    if call.answers and call.state is None and all(k.startswith(_URL_KEY) for k in call.answers):
        for answer in call.answers.values():
            if isinstance(answer, MCPError) or field(answer, "action", str) != "accept":
                raise MCPError("The server needs a page to be visited first; that was declined.")
        call = replace(call, answers=None)
    try:
        return await handler(call)
    except MCPError as error:
        if error.code != URL_REQUIRED or not isinstance(error.data, dict):
            raise
        pages = field(error.data, "elicitations", list[Fields], [])
        if pages and call.method in MAY_ASK and supports(call.caller, "elicitation", "url"):
            return InputRequired(
                {f"{_URL_KEY}{n}": Question(ELICIT, page) for n, page in enumerate(pages)}
            )
        urls = ", ".join(str(page.get("url")) for page in pages)
        raise MCPError(f"{error.message} Visit {urls} and try again.", data=error.data) from None
