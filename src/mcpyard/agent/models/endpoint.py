"""A model, ready to be asked: its key found, its package loaded, and its failures explained."""

import asyncio
import os
import re
from collections.abc import Callable
from typing import Self
from urllib.parse import urlsplit

from msgspec.structs import replace

from mcpyard.agent.extra import load, require
from mcpyard.agent.models.api import ModelApi, ModelFailed, ModelReply, OnText
from mcpyard.config.agents import ModelEntry
from mcpyard.core.background import backoff
from mcpyard.core.masking import Masker
from mcpyard.transport.dialing import is_url
from mcpyard.wire.fields import encode
from mcpyard.wire.types import SamplingRequest

Expand = Callable[[str, str, str], str]
"""Fills in the variables of a text, given the place in the configuration and the key."""

_ADAPTERS = {"openai": "OpenAiApi", "anthropic": "AnthropicApi"}
_OWN_URLS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}
_NO_KEY = "no-key"  # The packages insist on one, and would take the provider's for any endpoint.
_BYTES_PER_TOKEN = 4
_OVERFULL = re.compile(
    r"context[_ ](length|size|window)|maximum context|prompt is too long|input (is too )?l[oe]ng",
    re.IGNORECASE,
)


class ModelClient:
    def __init__(self, name: str, entry: ModelEntry, expand: Expand | None = None) -> None:
        self.name = name
        self.entry = entry
        self._expand = expand
        self._api: ModelApi | None = None
        self._opening = asyncio.Lock()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._api:
            await self._api.close()

    async def reply(self, request: SamplingRequest, on_text: OnText = len) -> ModelReply:
        """The packages retry a request that fails, but not a stream that breaks."""
        api, entry = await self._opened(), self.entry
        limits = filter(None, [request.max_tokens, entry.max_output_tokens])
        request = replace(request, max_tokens=min(limits, default=0))
        if request.temperature is None:
            request.temperature = entry.temperature
        shown: list[str] = []
        host_fault: list[Exception] = []

        def show(text: str) -> None:
            shown.append(text)
            try:
                on_text(text)
            except Exception as error:
                host_fault.append(error)
                raise

        failures = 0
        while True:
            try:
                return _counted(await api.reply(request, show), request)
            except Exception as error:
                failures += 1
                if host_fault:
                    raise
                if shown or failures > entry.retries or not _broke_off(error):
                    raise ModelFailed(self._explained(error)) from None
            await asyncio.sleep(backoff(failures))

    def check(self) -> None:
        """Raises what would fail before any request is sent."""
        require(self.entry.api)
        self._resolved()

    async def _opened(self) -> ModelApi:
        async with self._opening:
            if self._api is None:
                entry = self.entry = self._resolved()
                module = await load(f"mcpyard.agent.models.{entry.api}_api")
                self._api = await asyncio.to_thread(getattr(module, _ADAPTERS[entry.api]), entry)
            assert self._api
            return self._api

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
                raise ModelFailed(
                    f'The {where} has no API key. Set {prefix}_API_KEY, or give it an "apiKey".'
                )
        url = url or os.environ.get(f"{prefix}_BASE_URL") or _OWN_URLS[entry.api]
        if not is_url(url):
            raise ModelFailed(f'The "baseUrl" of the {where} is not a valid http(s) address.')
        if entry.api == "anthropic":  # Its package adds the version, and OpenAI's does not.
            url = url.rstrip("/").removesuffix("/v1")
        headers = {name: expand(value, f"headers.{name}") for name, value in entry.headers.items()}
        if not all(text.isascii() and text.isprintable() for text in (key, *headers.values())):
            raise ModelFailed(f'The "apiKey" or a header of the {where} is not plain ASCII text.')
        model = expand(entry.model, "model")
        return replace(entry, model=model, base_url=url, api_key=key or _NO_KEY, headers=headers)

    def _explained(self, error: Exception) -> str:
        """The two packages name their errors alike, and neither need be imported to tell."""
        entry, kind, status = self.entry, type(error).__name__, getattr(error, "status_code", 0)
        who = f'The model "{self.name}" at {urlsplit(entry.base_url or "").netloc.split("@")[-1]}'
        said = Masker([entry.api_key, *entry.headers.values()]).text(_detail(error))
        said = " ".join(said.split())[:400]
        if "Timeout" in kind and not status:
            return f'{who} was silent for {entry.timeout:g} s. Raise its "timeout" if it is slow.'
        if _broke_off(error) and not status:
            return f"{who} broke off its reply. {said}".rstrip()
        if kind == "APIConnectionError":
            return f'{who} cannot be reached: {said.rstrip(".")}. Check its "baseUrl".'
        if status in (401, 403):
            fault = "needs an API key" if entry.api_key == _NO_KEY else "refused the API key"
            cause = f'{fault}. Check its "apiKey"'
        elif status == 429:
            cause = 'has hit a rate limit or a quota. Try later, or raise its "retries"'
        elif status == 413 or _OVERFULL.search(said):
            cause = (
                "has an overfull context. Give the agent a shorter job, or lower its "
                '"previewBytes" or "searchAbove"'
            )
        elif status == 404:
            cause = 'was not found. Check its "model", "baseUrl" and "api"'
        else:
            cause = f"failed with HTTP {status}" if status >= 300 else "failed"
        return f"{who} {cause}. It said: {said}"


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
