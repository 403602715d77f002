"""A server in this process, reached through the same bytes as any other."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack

from mcpyard.core.caller import OWNER
from mcpyard.era.inbound.duplex import Duplex
from mcpyard.era.inbound.service import Service
from mcpyard.era.outbound.channel import Channel, Receiver
from mcpyard.wire.jsonrpc import RequestId, decode

Serving = Callable[[], AbstractAsyncContextManager[Service]]


class _Sink:
    congested = False

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver

    def send(self, data: bytes) -> None:
        asyncio.get_running_loop().call_soon(self._receiver.received, decode(data))


class MemoryChannel(Channel):
    def __init__(self, serving: Serving) -> None:
        self._serving = serving
        self._resources = AsyncExitStack()

    async def open(self, receiver: Receiver) -> None:
        service = await self._resources.enter_async_context(self._serving())
        self._duplex = Duplex(service, OWNER, _Sink(receiver))
        self._resources.push_async_callback(self._duplex.close)

    def send(
        self,
        data: bytes,
        request_id: RequestId | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        self._duplex.receive(decode(data))

    async def close(self) -> None:
        await self._resources.aclose()
