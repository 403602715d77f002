"""Reading JSON from another registry."""

import asyncio
from contextlib import suppress
from typing import Any, Self

import aiohttp
from yarl import URL

from mcpyard.core.background import backoff
from mcpyard.core.faults import Invalid, SourceFailed, parsed
from mcpyard.core.masking import Masker
from mcpyard.transport.http.fence import USER_AGENT, proxy_for

_MAX_BYTES = 32 * 1024 * 1024
_SECONDS = 60
_ATTEMPTS = 3
_PASSING = (429, 502, 503, 504)


class FetchRefused(SourceFailed):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Fetcher:
    """It follows no redirect: it goes only where it was told to, and so does the token."""

    def __init__(self, origin: str, token: str | None) -> None:
        if token and not (token.isascii() and token.isprintable()):
            raise Invalid("token", "it must be one line of ASCII.")
        self.date = ""  # The other side's clock at its last answer.
        self._origin = origin
        self._token = token

    async def __aenter__(self) -> Self:
        headers = USER_AGENT | {"accept": "application/json"}
        self._http = aiohttp.ClientSession(
            headers=headers | ({"authorization": f"Bearer {self._token}"} if self._token else {}),
            timeout=aiohttp.ClientTimeout(total=_SECONDS),
            proxy=proxy_for(URL(self._origin)),
        )
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._http.close()

    async def get(self, path: str, query: dict[str, str] | None = None) -> Any:
        for failures in range(1, _ATTEMPTS):
            try:
                return await self._get(path, query)
            except SourceFailed as error:
                if isinstance(error, FetchRefused) and error.status not in _PASSING:
                    raise
            await asyncio.sleep(backoff(failures, first=0.5))
        return await self._get(path, query)

    async def _get(self, path: str, query: dict[str, str] | None) -> Any:
        url, body = self._origin + path, bytearray()
        try:
            async with self._http.get(url, params=query, allow_redirects=False) as response:
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > _MAX_BYTES:
                        raise FetchRefused(
                            f"{url} sent more than {_MAX_BYTES:,} bytes.", response.status
                        )
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            cause = str(error) or f"no answer within {_SECONDS} s"
            raise SourceFailed(f"{url} cannot be reached: {cause}.") from None
        self.date = response.headers.get("date", "")
        data = None
        with suppress(Invalid):
            data = parsed(bytes(body))
        if response.status == 200 and data is not None:
            return data
        said = (data.get("error") or data.get("detail")) if isinstance(data, dict) else None
        if isinstance(said, dict):
            said = said.get("message")
        if response.status == 401 and not self._token:
            said = "Give a token for it (--token-from VARIABLE)."
        if location := response.headers.get("location"):
            said = f"It points to {location}."
        reason = " ".join(str(said or "That is not a registry's answer.").split())
        reason = Masker([self._token]).known(reason)
        hint = " If that is a hub, leave out /mcp." * self._origin.endswith("/mcp")
        message = f"{url} answered HTTP {response.status}. {reason[:400]}{hint}"
        raise FetchRefused(message, response.status)
