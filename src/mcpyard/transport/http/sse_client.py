"""Calling a server over HTTP+SSE: one stream brings everything, and names where to post."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

import aiohttp
from yarl import URL

from mcpyard.era.outbound.channel import HttpRefusal, Receiver
from mcpyard.transport.http.client_base import (
    EVENT_STREAM,
    JSON,
    NETWORK_ERRORS,
    HttpChannel,
    read_body,
    read_events,
)
from mcpyard.transport.http.fence import same_origin
from mcpyard.wire.errors import ConnectionFailed, MCPError
from mcpyard.wire.jsonrpc import RequestId, decode
from mcpyard.wire.sse import EventParser, SseEvent

_POST_HEADERS = {"content-type": JSON}
_ORDERING_SECONDS = 1.0


class SseChannel(HttpChannel):
    predates_stateless = True

    async def open(self, receiver: Receiver) -> None:
        await super().open(receiver)
        self._posting: dict[RequestId, asyncio.Task[None]] = {}
        response = await self._request("GET", {"accept": EVENT_STREAM})
        try:
            if response.status != 200 or response.content_type != EVENT_STREAM:
                raise self._refusal(response, await read_body(response))
            events = read_events(response, EventParser())
            self._endpoint = await self._find_endpoint(events)
        except NETWORK_ERRORS as error:
            response.close()
            raise self._failure(error) from None
        except BaseException:
            response.close()
            raise
        self._background.spawn(self._read(response, events))

    async def _find_endpoint(self, events: AsyncIterator[SseEvent]) -> URL:
        async for event in events:
            if event.name == "endpoint":
                with suppress(ValueError):
                    endpoint = self._url.join(URL(event.data.decode().strip()))
                    if same_origin(endpoint, self._url):
                        return endpoint
                raise ConnectionFailed(f"{self._name} wants messages posted to another origin.")
        raise ConnectionFailed(f"{self._name} closed its stream without naming an endpoint.")

    async def _read(
        self, response: aiohttp.ClientResponse, events: AsyncIterator[SseEvent]
    ) -> None:
        ending = ConnectionFailed(f"{self._name} closed its stream.")
        try:
            async with response:
                async for event in events:
                    if event.name == "message":
                        self._receiver.received(decode(event.data))
        except MCPError as error:
            ending = ConnectionFailed(f"{self._name} sent what cannot be read. {error.message}")
        except NETWORK_ERRORS as error:
            ending = self._failure(error)
        self._receiver.closed(ending)

    def send(
        self,
        data: bytes,
        request_id: RequestId | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        # A cancellation must not overtake the request that it is about.
        earlier = list(self._posting.values()) if request_id is None else []
        post = self._background.spawn(self._post(data, request_id, earlier))
        if request_id is not None:
            self._posting[request_id] = post
            post.add_done_callback(lambda _: self._posting.pop(request_id, None))

    def drop(self, request_id: RequestId) -> None:
        if post := self._posting.get(request_id):  # Some servers hold it until the call is done.
            asyncio.get_running_loop().call_later(self._delivery_seconds, post.cancel)

    async def establish(self, version: str, initialized: bytes) -> None:
        await self._post(initialized, None, [])

    async def _post(
        self, data: bytes, request_id: RequestId | None, earlier: list[asyncio.Task[None]]
    ) -> None:
        if earlier:
            await asyncio.wait(earlier, timeout=_ORDERING_SECONDS)
        try:
            async with (
                asyncio.timeout(self._delivery_seconds if request_id is None else None),
                await self._request("POST", _POST_HEADERS, data, self._endpoint) as response,
            ):
                body = await read_body(response)
                if response.status >= 300:
                    raise self._refusal(response, body)
        except Exception as error:  # Whatever went wrong, the call must not hang.
            if request_id is not None:
                failure = error if isinstance(error, MCPError) else self._failure(error)
                self._receiver.request_failed(request_id, failure)
            if isinstance(error, HttpRefusal) and error.status == 404:
                # A proxy can keep the stream open after the server behind it has restarted.
                self._receiver.closed(ConnectionFailed(f"{self._name} has forgotten our session."))
