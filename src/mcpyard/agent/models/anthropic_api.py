"""Anthropic's Messages API."""

from anthropic import AsyncAnthropic

from mcpyard.agent.models.api import (
    OWN,
    ModelReply,
    OnText,
    Stop,
    base64_of,
    blocks_of,
    fitted,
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


class AnthropicApi:
    def __init__(self, entry: ModelEntry) -> None:
        self._entry = entry
        self._client = AsyncAnthropic(
            api_key=entry.api_key,
            base_url=entry.base_url,
            default_headers=entry.headers,
            timeout=entry.timeout,
            max_retries=entry.retries,
            open_telemetry=False,
        )
        self._messages = self._client.messages

    async def close(self) -> None:
        await self._client.close()

    async def reply(self, request: SamplingRequest, on_text: OnText) -> ModelReply:
        draft = _Draft()
        stream = await self._messages.create(stream=True, **self._body(request))
        async with stream:
            async for event in stream:
                if text := draft.add(event.to_dict(warnings=False)):
                    on_text(text)
        return draft.finished()

    def _body(self, request: SamplingRequest) -> Fields:
        tools = [
            present(name=tool.name, description=tool.description, input_schema=tool.input_schema)
            for tool in request.tools or ()
        ]
        choice = _CHOICES.get((request.tool_choice or {}).get("mode", ""))
        # The API has dropped it for its newer models, so a server's wish alone does not send it.
        takes_temperature = self._entry.temperature is not None
        return present(
            model=self._entry.model,
            system=request.system_prompt or None,
            messages=[m for m in map(self._message, request.messages) if m["content"]],
            max_tokens=request.max_tokens or _DEFAULT_OUTPUT_TOKENS,
            tools=tools or None,
            tool_choice={"type": choice} if tools and choice else None,
            stop_sequences=request.stop_sequences or None,
            extra_body={"temperature": request.temperature} if takes_temperature else None,
        )

    def _message(self, message: SamplingMessage) -> Fields:
        own = (message.meta or {}).get(OWN)
        thinking = own if isinstance(own, list) else []
        return {"role": message.role, "content": [*thinking, *self._blocks(blocks_of(message))]}

    def _blocks(self, blocks: list[SamplingContent]) -> list[Fields]:
        """The API refuses a text block that is blank."""
        return [self._block(b) for b in blocks if not isinstance(b, Text) or b.text.strip()]

    def _block(self, block: SamplingContent) -> Fields:
        if isinstance(block, ToolUse):
            return {"type": "tool_use", "id": block.id, "name": block.name, "input": block.input}
        if isinstance(block, ToolUseResult):
            return {
                "type": "tool_result",
                "tool_use_id": block.tool_use_id,
                "content": self._blocks([fitted(part, self._entry) for part in block.content]),
                "is_error": block.is_error,
            }
        part = fitted(block, self._entry)
        if isinstance(part, Text):
            return {"type": "text", "text": part.text}
        source = {"type": "base64", "media_type": part.mime_type, "data": base64_of(part)}
        return {"type": "image", "source": source}


class _Draft:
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
