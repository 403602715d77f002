"""Chat Completions, which OpenAI and most other endpoints speak."""

from typing import Any

from openai import AsyncOpenAI

from mcpyard.agent.models.api import (
    OWN,
    ModelReply,
    Stop,
    base64_of,
    blocks_of,
    for_model,
    tool_use,
)
from mcpyard.config.sections import ModelEntry
from mcpyard.wire.fields import Fields, encode, present
from mcpyard.wire.text import well_formed
from mcpyard.wire.types import (
    Image,
    SamplingContent,
    SamplingMessage,
    SamplingRequest,
    Text,
    ToolUse,
    ToolUseResult,
)

_STOPS: dict[str, Stop] = {"length": "maxTokens", "content_filter": "refusal"}
_UNFINISHED = (None, "error", "insufficient_system_resource")  # As some other endpoints say it.


def connect(**options: Any) -> AsyncOpenAI:
    client = AsyncOpenAI(**options)
    _ = client.chat.completions  # Its first use imports much, which must not hold up the loop.
    return client


async def stream(client: AsyncOpenAI, entry: ModelEntry, request: SamplingRequest) -> Any:
    system = request.system_prompt
    messages: list[Fields] = [{"role": "system", "content": system}] if system else []
    for message in request.messages:
        is_own = message.role == "assistant"
        messages += [_assistant_message(message)] if is_own else _user_messages(message, entry)
    tools = [
        present(name=tool.name, description=tool.description, parameters=tool.input_schema)
        for tool in request.tools or ()
    ]
    # OpenAI's reasoning models refuse the old name, and most other endpoints ignore the new.
    is_openai = client.base_url.host.endswith((".openai.com", ".azure.com"))
    limit_key = "max_completion_tokens" if is_openai else "max_tokens"
    body = present(
        model=entry.model,
        messages=messages,
        tools=[{"type": "function", "function": tool} for tool in tools] or None,
        tool_choice=(request.tool_choice or {}).get("mode") if tools else None,
        temperature=request.temperature,
        stop=request.stop_sequences or None,
        stream_options={"include_usage": True},
        **{limit_key: request.max_tokens or None},
    )
    return await client.chat.completions.create(stream=True, **body)


def _user_messages(message: SamplingMessage, entry: ModelEntry) -> list[Fields]:
    """A tool's message can hold only text, so its pictures follow as the user's."""
    messages: list[Fields] = []
    rest: list[Text | Image] = []
    for block in blocks_of(message):
        if not isinstance(block, ToolUseResult):
            rest.append(for_model(block, entry))
            continue
        parts = [for_model(part, entry) for part in block.content]
        text = "\n".join(p.text if isinstance(p, Text) else "[A picture follows.]" for p in parts)
        content = f"Error: {text}" if block.is_error else text
        messages.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": content})
        rest += [part for part in parts if isinstance(part, Image)]
    texts = [part.text for part in rest if isinstance(part, Text)]
    if len(texts) < len(rest):
        messages.append({"role": "user", "content": list(map(_part, rest))})
    elif texts:  # Not every endpoint takes a list.
        messages.append({"role": "user", "content": "\n\n".join(texts)})
    return messages


def _part(block: Text | Image) -> Fields:
    if isinstance(block, Text):
        return {"type": "text", "text": block.text}
    url = f"data:{block.mime_type};base64,{base64_of(block)}"
    return {"type": "image_url", "image_url": {"url": url}}


def _assistant_message(message: SamplingMessage) -> Fields:
    """Malformed arguments go back as {}, because some endpoints refuse what they cannot parse."""
    calls = [
        {
            "id": block.id,
            "type": "function",
            "function": {"name": block.name, "arguments": encode(block.input).decode()},
            **present(extra_content=(block.meta or {}).get(OWN)),
        }
        for block in blocks_of(message)
        if isinstance(block, ToolUse)
    ]
    reasoning = (message.meta or {}).get(OWN)
    return {"role": "assistant", "content": message.text or (None if calls else "")} | present(
        tool_calls=calls or None,
        reasoning_content=reasoning if calls and isinstance(reasoning, str) else None,
    )


class Accumulator:
    """A reply so far. The package's own accumulator refuses what compatible endpoints send."""

    def __init__(self) -> None:
        self._text = self._reasoning = ""
        self._calls: list[dict[str, Any]] = []
        self._by_index: dict[object, dict[str, Any]] = {}
        self._finish: str | None = None
        self._is_refusal = False
        self._usage: Fields = {}

    def add(self, chunk: Fields) -> str:
        self._usage = chunk.get("usage") or self._usage
        choice = (chunk.get("choices") or [{}])[0]
        self._finish = choice.get("finish_reason") or self._finish
        delta = choice.get("delta") or {}
        self._reasoning += delta.get("reasoning_content") or ""
        self._is_refusal |= bool(delta.get("refusal"))
        for piece in delta.get("tool_calls") or ():
            self._add_to_call(piece)
        text = well_formed(delta.get("content") or delta.get("refusal") or "")
        self._text += text
        return text

    def _add_to_call(self, piece: Fields) -> None:
        """Some endpoints give every call the same index, or none, but each its own id."""
        call, function = self._by_index.get(piece.get("index")), piece.get("function") or {}
        if call is None or (function.get("name") and piece.get("id") not in (None, "", call["id"])):
            call = {"id": piece.get("id"), "name": "", "arguments": "", "own": None}
            self._by_index[piece.get("index")] = call
            self._calls.append(call)
        arguments = function.get("arguments") or ""
        call["name"] = function.get("name") or call["name"]
        call["arguments"] += arguments if isinstance(arguments, str) else encode(arguments).decode()
        call["own"] = piece.get("extra_content") or call["own"]

    def finished(self) -> ModelReply:
        if self._finish in _UNFINISHED:
            raise EOFError(self._finish or "")
        blocks: list[SamplingContent] = [Text(self._text)] if self._text else []
        for call in self._calls:
            name, arguments = well_formed(call["name"]), well_formed(call["arguments"])
            blocks.append(tool_use(call["id"], name, arguments, call["own"]))
        meta = {OWN: well_formed(self._reasoning)} if self._reasoning else None
        stop = _STOPS.get(self._finish or "", "toolUse" if self._calls else "endTurn")
        return ModelReply(
            SamplingMessage("assistant", blocks, meta=meta),
            "refusal" if self._is_refusal else stop,
            self._usage.get("prompt_tokens") or 0,
            self._usage.get("completion_tokens") or 0,
        )
