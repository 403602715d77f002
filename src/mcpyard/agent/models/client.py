"""A model, ready to be asked by an agent or for a server's sampling request."""

import asyncio
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, Self
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from mcpyard.agent.models.api import ModelReply, OnText, blocks_of
from mcpyard.agent.tree import ignore
from mcpyard.client.callbacks import typed
from mcpyard.config.sections import ModelEntry
from mcpyard.core.background import backoff
from mcpyard.core.call import Question
from mcpyard.core.extras import load, require
from mcpyard.core.masking import Masker
from mcpyard.core.questions import Answerer
from mcpyard.transport.dial import is_url
from mcpyard.wire.errors import INVALID_PARAMS, MCPError
from mcpyard.wire.fields import Fields, encode, plain
from mcpyard.wire.methods import ELICIT
from mcpyard.wire.types import (
    ElicitResult,
    SamplingContent,
    SamplingMessage,
    SamplingRequest,
    SamplingResult,
    Text,
)

Expand = Callable[[str, str, str], str]
"""Fills in the variables of a text, given the place in the configuration and the key."""

_OWN_URLS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}
_NO_KEY = "no-key"  # The packages insist on one, and would take the provider's for any endpoint.
_BYTES_PER_TOKEN = 4
_OVERFULL = re.compile(
    r"context[_ ](length|size|window)|maximum context|prompt is too long|input (is too )?l[oe]ng",
    re.IGNORECASE,
)
_REFUSED = -1  # The protocol's code for a user's refusal.
_EDIT = {
    "type": "string",
    "title": "Replacement",
    "description": "Leave this empty to approve, or write a text in place of the last message.",
}


class ModelClient:
    def __init__(self, name: str, entry: ModelEntry, expand: Expand | None = None) -> None:
        self.name = name
        self.entry = entry
        self._expand = expand
        self._adapter: Any = None  # The module for its API.
        self._client: Any = None  # The provider's own.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._client:
            await self._client.close()

    async def reply(self, request: SamplingRequest, on_text: OnText = ignore) -> ModelReply:
        """The packages retry a request that fails, but not a stream that breaks."""
        if self._client is None:
            await self._open()
        entry = self.entry
        limits = filter(None, [request.max_tokens, entry.max_output_tokens])
        request = replace(request, max_tokens=min(limits, default=0))  # 0 sets no limit.
        if request.temperature is None:
            request.temperature = entry.temperature
        failures = 0
        while True:
            accumulator, has_shown, is_showing = self._adapter.Accumulator(), False, False
            try:
                async with await self._adapter.stream(self._client, entry, request) as events:
                    async for event in events:
                        if text := accumulator.add(event.to_dict(warnings=False)):
                            has_shown = is_showing = True
                            on_text(text)
                            is_showing = False
                return _counted(accumulator.finished(), request)
            except Exception as error:
                if is_showing:  # The fault is the callback's, and not the model's.
                    raise
                failures += 1
                if has_shown or failures > entry.retries or not _broke_off(error):
                    raise MCPError(self._explained(error)) from None
            await asyncio.sleep(backoff(failures))

    def check(self) -> None:
        """Raises what would fail before any request is sent."""
        require(self.entry.api)
        self._resolved()

    async def _open(self) -> None:
        entry = self.entry = self._resolved()
        self._adapter = await load(f"mcpyard.agent.models.{entry.api}_api")
        self._client = await asyncio.to_thread(
            self._adapter.connect,
            api_key=entry.api_key,
            base_url=entry.base_url,
            default_headers=entry.headers,
            timeout=entry.timeout,
            max_retries=entry.retries,
        )

    def _resolved(self) -> ModelEntry:
        entry, where, prefix = self.entry, f'model "{self.name}"', self.entry.api.upper()

        def expand(text: str | None, key: str) -> str:
            return (self._expand(text, where, key) if text and self._expand else text or "").strip()

        url, key = expand(entry.base_url, "baseUrl"), expand(entry.api_key, "apiKey")
        if not (url or key):
            key = os.environ.get(f"{prefix}_API_KEY") or ""
            if self._expand and not key:  # It may be in the home's file of variables.
                key = expand(f"${{{prefix}_API_KEY:-}}", "apiKey")
            if not key:
                raise MCPError(
                    f'The {where} has no API key. Set {prefix}_API_KEY, or give it an "apiKey".'
                )
        url = url or os.environ.get(f"{prefix}_BASE_URL") or _OWN_URLS[entry.api]
        if not is_url(url):
            raise MCPError(f'The "baseUrl" of the {where} is not a valid http(s) address.')
        if entry.api == "anthropic":  # Its package adds the version, and OpenAI's does not.
            url = url.rstrip("/").removesuffix("/v1")
        headers = {name: expand(value, f"headers.{name}") for name, value in entry.headers.items()}
        if not all(text.isascii() and text.isprintable() for text in (key, *headers.values())):
            raise MCPError(f'The "apiKey" or a header of the {where} is not plain ASCII text.')
        model = expand(entry.model, "model")
        return replace(entry, model=model, base_url=url, api_key=key or _NO_KEY, headers=headers)

    def _explained(self, error: Exception) -> str:
        """The two packages name their errors alike, and neither need be imported to tell."""
        entry, kind, status = self.entry, type(error).__name__, getattr(error, "status_code", 0)
        who = f'The model "{self.name}" at {urlsplit(entry.base_url or "").netloc.split("@")[-1]}'
        detail = Masker([entry.api_key, *entry.headers.values()]).text(_detail(error))
        detail = " ".join(detail.split())[:400]
        if "Timeout" in kind and not status:
            return f'{who} was silent for {entry.timeout:g} s. Raise its "timeout" if it is slow.'
        if _broke_off(error) and not status:
            return f"{who} broke off its reply. {detail}".rstrip()
        if kind == "APIConnectionError":
            return f'{who} cannot be reached: {detail.rstrip(".")}. Check its "baseUrl".'
        if status in (401, 403):
            fault = "needs an API key" if entry.api_key == _NO_KEY else "refused the API key"
            cause = f'{fault}. Check its "apiKey"'
        elif status == 429:
            cause = 'has hit a rate limit or a quota. Try later, or raise its "retries"'
        elif status == 413 or _OVERFULL.search(detail):
            cause = (
                "has an overfull context. Give the agent a shorter job, or lower its "
                '"previewBytes" or "searchAbove"'
            )
        elif status == 404:
            cause = 'was not found. Check its "model", "baseUrl" and "api"'
        else:
            cause = f"failed with HTTP {status}" if status >= 300 else "failed"
        return f"{who} {cause}. It said: {detail}"


def _broke_off(error: Exception) -> bool:
    """Whether it came after the response had begun, where the packages no longer retry."""
    names = {type(each).__name__ for each in (error, error.__cause__)}
    overloaded = getattr(error, "status_code", 0) == 200
    return overloaded or bool(names & {"EOFError", "ReadError", "RemoteProtocolError"})


def _detail(error: BaseException) -> str:
    body = getattr(error, "body", None)
    if isinstance(body, dict):
        inner = body.get("error", body)
        return str(inner.get("message", inner) if isinstance(inner, dict) else inner)
    return str(error.__cause__ or "") or str(error)


def _counted(reply: ModelReply, request: SamplingRequest) -> ModelReply:
    """An endpoint that reports no usage must not make the budget endless."""
    if not (reply.input_tokens or reply.output_tokens):
        reply.input_tokens = len(encode(request)) // _BYTES_PER_TOKEN
        reply.output_tokens = len(encode(reply.message)) // _BYTES_PER_TOKEN
    return reply


class _Hint(Struct):
    name: str = ""


class _Preferences(Struct, rename="camel"):
    hints: list[_Hint] = []
    cost_priority: float = 0
    speed_priority: float = 0
    intelligence_priority: float = 0


def sampling_request(question: Question) -> SamplingRequest:
    """Without `_meta`, where a server could plant what passes for the model's own reasoning."""
    request = typed(question.params, SamplingRequest)
    if request.max_tokens < 1 or not request.messages:
        raise MCPError(
            "A sampling request needs messages, and `maxTokens` above 0.", INVALID_PARAMS
        )
    request.messages = [SamplingMessage(m.role, _bare(m)) for m in request.messages]
    return request


def _bare(message: SamplingMessage) -> list[SamplingContent]:
    return [replace(block, meta=None) for block in blocks_of(message)]


def preferred_model(
    preferences: dict[str, Any] | None, models: Mapping[str, ModelEntry], own: str
) -> str:
    """The first hint that fits any model narrows the choice, and the priorities make it."""
    try:
        wanted = msgspec.convert(preferences or {}, _Preferences)
    except msgspec.ValidationError:
        return own  # Preferences are advisory.
    names = [own, *(name for name, m in models.items() if m.sampling and m.model and name != own)]
    for hint in (hint.name.lower() for hint in wanted.hints if hint.name):
        if matching := [name for name in names if hint in f"{name} {models[name].model}".lower()]:
            names = matching
            break

    def score(name: str) -> float:
        model = models[name]
        return (
            wanted.cost_priority * (1 - model.cost)
            + wanted.speed_priority * model.speed
            + wanted.intelligence_priority * model.intelligence
        )

    return max(names, key=score)


async def reviewed(
    request: SamplingRequest, asker: str, model: str, ask: Answerer
) -> SamplingRequest:
    """As the person approves or edits it. It is a form, so that any client can show it."""
    lines = [f"{asker} wants a reply of up to {request.max_tokens} tokens from the model {model}."]
    if request.system_prompt:
        lines.append(f"  system: {request.system_prompt}")
    lines += [f"  {message.role}: {message.text or '[not text]'}" for message in request.messages]
    form = {"type": "object", "properties": {"replacement": _EDIT}}
    question = Question(ELICIT, {"message": "\n".join(lines), "requestedSchema": form})
    answer = typed(await ask(question), ElicitResult)
    if answer.action != "accept":
        raise MCPError("The user refused the sampling request.", _REFUSED)
    if text := (answer.content or {}).get("replacement"):
        last = request.messages[-1]
        kept = [block for block in blocks_of(last) if not isinstance(block, Text)]
        edited = SamplingMessage(last.role, [*kept, Text(str(text))])
        return replace(request, messages=[*request.messages[:-1], edited])
    return request


def as_answer(reply: ModelReply, model: str) -> Fields:
    """One block unless there are calls, which is all that servers of older revisions take."""
    content = _bare(reply.message) if reply.calls else Text(reply.message.text)
    stop = "maxTokens" if reply.stop == "contextFull" else reply.stop
    answer: Fields = plain(SamplingResult("assistant", content, model, stop))
    return answer
