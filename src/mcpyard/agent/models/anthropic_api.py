"""Anthropic's Messages API."""

from typing import Any

from anthropic import AsyncAnthropic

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
    SamplingContent,
    SamplingMessage,
    SamplingRequest,
    Text,
    ToolUse,
    ToolUseResult,
)

_DEFAULT_OUTPUT_TOKENS = 8192  # The API insists on a limit.
_STOPS: dict[str, Stop] = {
    "max_tokens": "maxTokens",
    "stop_sequence": "stopSequence",
    "tool_use": "toolUse",
    "refusal": "refusal",
    "model_context_window_exceeded": "contextFull",
}
_UNFINISHED = (None, "pause_turn", "schema_enforcement_failed")
_CHOICES = {"auto": "auto", "required": "any", "none": "none"}
_READ = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


def connect(**options: Any) -> AsyncAnthropic:
    client = AsyncAnthropic(open_telemetry=False, **options)
    _ = client.messages  # Its first use imports much, which must not hold up the event loop.
    return client


async def stream(client: AsyncAnthropic, entry: ModelEntry, request: SamplingRequest) -> Any:
    tools = [
        present(name=tool.name, description=tool.description, input_schema=tool.input_schema)
        for tool in request.tools or ()
    ]
    choice = _CHOICES.get((request.tool_choice or {}).get("mode", ""))
    # The API has dropped it for its newer models, so a server's wish alone does not send it.
    takes_temperature = entry.temperature is not None
    messages = [_message(message, entry) for message in request.messages]
    body = present(
        model=entry.model,
        system=request.system_prompt or None,
        messages=[message for message in messages if message["content"]],
        max_tokens=request.max_tokens or _DEFAULT_OUTPUT_TOKENS,
        tools=tools or None,
        tool_choice={"type": choice} if tools and choice else None,
        stop_sequences=request.stop_sequences or None,
        extra_body={"temperature": request.temperature} if takes_temperature else None,
    )
    return await client.messages.create(stream=True, **body)


def _message(message: SamplingMessage, entry: ModelEntry) -> Fields:
    own = (message.meta or {}).get(OWN)
    thinking = own if isinstance(own, list) else []
    return {"role": message.role, "content": [*thinking, *_blocks(blocks_of(message), entry)]}


def _blocks(blocks: list[SamplingContent], entry: ModelEntry) -> list[Fields]:
    """The API refuses a text block that is blank."""
    return [_block(b, entry) for b in blocks if not isinstance(b, Text) or b.text.strip()]


def _block(block: SamplingContent, entry: ModelEntry) -> Fields:
    if isinstance(block, ToolUse):
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": block.input}
    if isinstance(block, ToolUseResult):
        return {
            "type": "tool_result",
            "tool_use_id": block.tool_use_id,
            "content": _blocks([for_model(part, entry) for part in block.content], entry),
            "is_error": block.is_error,
        }
    part = for_model(block, entry)
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    source = {"type": "base64", "media_type": part.mime_type, "data": base64_of(part)}
    return {"type": "image", "source": source}


class Accumulator:
    """A reply so far. The package's own accumulator would take cut-off arguments for whole."""

    def __init__(self) -> None:
        self._blocks: dict[int, Fields] = {}
        self._stop: str | None = None
        self._usage: Fields = {}

    def add(self, event: Fields) -> str:
        delta = event.get("delta") or {}
        self._usage |= present(**(event.get("message") or event).get("usage") or {})
        self._stop = delta.get("stop_reason") or self._stop
        if event["type"] == "content_block_start":
            delta = self._blocks[event["index"]] = dict(event["content_block"])
        elif event["type"] == "content_block_delta":
            block = self._blocks.setdefault(event["index"], {"type": "text"})
            for key in ("text", "partial_json", "thinking", "signature"):
                if delta.get(key):
                    block[key] = (block.get(key) or "") + well_formed(delta[key])
        return well_formed(delta.get("text") or "")

    def finished(self) -> ModelReply:
        if self._stop in _UNFINISHED:
            raise EOFError(self._stop or "")
        blocks: list[SamplingContent] = []
        thinking = []
        for block in self._blocks.values():
            if block["type"] == "tool_use":
                arguments = block.get("partial_json") or encode(block.get("input")).decode()
                blocks.append(tool_use(block.get("id"), block["name"], arguments))
            elif block["type"] in ("thinking", "redacted_thinking"):
                thinking.append(block)
            elif block.get("text"):
                blocks.append(Text(block["text"]))
        return ModelReply(
            SamplingMessage("assistant", blocks, meta={OWN: thinking} if thinking else None),
            _STOPS.get(self._stop or "", "endTurn"),
            sum(self._usage.get(key, 0) for key in _READ),
            self._usage.get("output_tokens", 0),
        )
