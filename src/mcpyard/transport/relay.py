"""Copying an editor's stdio to the hub and back, where its pipes cannot be handed over."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from mcpyard.connect import LOST
from mcpyard.era.transcripts import SessionReplay
from mcpyard.transport.control import Streams
from mcpyard.transport.stdio import DRAIN_SECONDS, MAX_UNREAD_BYTES, Stdio
from mcpyard.wire.errors import MCPError
from mcpyard.wire.framing import LineSplitter
from mcpyard.wire.jsonrpc import Malformed, decode, encode_error

log = logging.getLogger("mcpyard")

_POLL_SECONDS = 1.0
_MAX_WAITING_LINES = 256

Join = Callable[[bool], Awaitable[Streams | None]]
"""Takes whether a hub may be started. Gives None if none is running and none may be."""


class StdioProxy:
    def __init__(self, join: Join) -> None:
        self._join = join
        self._replay = SessionReplay()
        self._input = LineSplitter()
        self._waiting: asyncio.Queue[bytes | None] = asyncio.Queue()  # Bounded by holding stdin.
        self._stdio = Stdio(self._take_input)
        self._hub: asyncio.StreamWriter | None = None
        self._receiving: asyncio.Task[None] | None = None

    async def run(self) -> None:
        await self._attach(may_start=True)
        await self._stdio.open()
        sending = asyncio.create_task(self._send_all())
        try:
            await self._stdio.finished.wait()
            self._waiting.put_nowait(None)
            await asyncio.wait([sending], timeout=DRAIN_SECONDS + _POLL_SECONDS)
        finally:
            sending.cancel()
            await self._stdio.close()

    def _take_input(self, data: bytes) -> None:
        for line in self._input.feed(data):
            if isinstance(line, Malformed):
                self._stdio.send(encode_error(line.request_id, line.error))
            else:
                self._waiting.put_nowait(line)
        if self._waiting.qsize() > _MAX_WAITING_LINES:
            self._stdio.hold_input(True)

    async def _send_all(self) -> None:
        while (line := await self._next_line()) is not None:
            incoming = decode(line)
            if self._hub is None and not self._replay.needs_a_hub(incoming):
                self._tell_client(self._replay.answer_alone(incoming))
                continue
            try:
                hub = self._hub or await self._attach(may_start=True)
            except MCPError as error:
                log.error("%s", error.message)
                self._tell_client(self._replay.refuse(incoming, error))
                continue
            assert hub is not None
            self._replay.from_client(incoming, line)
            with suppress(OSError):  # The receiving side notices, and fails what was pending.
                hub.write(line + b"\n")
                await hub.drain()
        if self._hub and self._receiving:
            self._replay.closing()
            with suppress(OSError):
                self._hub.write_eof()
            await self._receiving

    async def _next_line(self) -> bytes | None:
        """While there is no hub, keep an eye out for one that someone else starts."""
        while self._waiting.empty():
            self._stdio.hold_input(False)
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    return await self._waiting.get()
            if self._hub is None:
                with suppress(MCPError):
                    await self._attach(may_start=False)
        return self._waiting.get_nowait()

    async def _attach(self, *, may_start: bool) -> asyncio.StreamWriter | None:
        if streams := await self._join(may_start):
            reader, self._hub = streams
            self._hub.transport.set_write_buffer_limits(MAX_UNREAD_BYTES)
            to_hub, to_client = self._replay.rejoined()
            self._hub.writelines(line + b"\n" for line in to_hub)
            self._tell_client(to_client)
            self._receiving = asyncio.create_task(self._receive_all(reader, self._hub))
        return self._hub

    async def _receive_all(self, reader: asyncio.StreamReader, hub: asyncio.StreamWriter) -> None:
        lines = LineSplitter(limit=1 << 30)  # The hub has applied the limit, and added to the size.
        with suppress(OSError):
            while data := await reader.read(MAX_UNREAD_BYTES):
                for line in lines.feed(data):
                    if isinstance(line, bytes):
                        replacement = self._replay.from_hub(decode(line))
                        self._tell_client([line] if replacement is None else replacement)
                await self._stdio.writable.wait()
        self._hub = None
        hub.close()
        self._tell_client(self._replay.lost(LOST))

    def _tell_client(self, lines: list[bytes]) -> None:
        for line in lines:
            self._stdio.send(line)
