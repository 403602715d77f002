"""How this machine's `mcpyard` commands reach a running hub, and relay an editor's stdio to it.

It is a socket on loopback with the framing of stdio, so that `connect` can copy bytes and needs no
HTTP library. The first line must carry a secret that only the hub's owner can read.
"""

import asyncio
import hmac
import logging
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Literal, cast

import msgspec
from msgspec import Struct

from mcpyard.core.background import Background, within
from mcpyard.core.call import OWNER
from mcpyard.era.inbound.duplex import Duplex
from mcpyard.era.inbound.service import Service
from mcpyard.era.transcripts import SessionReplay
from mcpyard.transport.stdio import DRAIN_SECONDS, MAX_UNREAD_BYTES, LineWriter, Stdio
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import encode
from mcpyard.wire.framing import LineSplitter
from mcpyard.wire.jsonrpc import Malformed, decode, encode_error

log = logging.getLogger("mcpyard")

_MAX_REQUEST_BYTES = 64 * 1024
_REQUEST_SECONDS = 5
_MAX_CONNECTIONS = 1024
_POLL_SECONDS = 1.0
_MAX_WAITING_LINES = 256
_LOST = "The hub stopped during this call, which may or may not have had its effect."

Purpose = Literal["join", "status", "refresh", "stop", "link"]
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Join = Callable[[bool], Awaitable[Streams | None]]
"""Takes whether a hub may be started. Gives None if none is running and none may be."""


class ControlRequest(Struct):
    secret: str
    purpose: Purpose
    project: bytes | None = None  # A path need not be text.
    bundle: str | None = None


class ControlServer:
    """`commands` answers the purposes other than joining."""

    def __init__(self, service: Service, commands: dict[str, Callable[[], Awaitable[Any]]]) -> None:
        self.secret = os.urandom(32).hex()
        self.service = service
        self.commands = commands
        self.connections: set[_ControlConnection] = set()
        self.background = Background()

    @property
    def joined(self) -> int:
        return sum(connection.duplex is not None for connection in self.connections)

    async def open(self) -> int:
        """Returns the port."""
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(lambda: _ControlConnection(self), "127.0.0.1", 0)
        port: int = self._server.sockets[0].getsockname()[1]
        return port

    async def drain(self, seconds: float) -> None:
        self._server.close()
        await asyncio.gather(*(connection.drain(seconds) for connection in list(self.connections)))
        await self.background.join()


class _ControlConnection(asyncio.Protocol):
    def __init__(self, control: ControlServer) -> None:
        self.duplex: Duplex | None = None
        self.congested = False
        self._control = control
        self._request = b""
        self._lines = LineSplitter()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        self._socket.set_write_buffer_limits(MAX_UNREAD_BYTES)
        self._writer = LineWriter(self._write)
        self.send = self._writer.send
        patience = _REQUEST_SECONDS if len(self._control.connections) < _MAX_CONNECTIONS else 0
        self._deadline = asyncio.get_running_loop().call_later(patience, self._socket.abort)
        self._control.connections.add(self)

    def _write(self, data: bytes) -> None:
        if not self._socket.is_closing():
            self._socket.write(data)

    def data_received(self, data: bytes) -> None:
        if self.duplex is None:
            line, complete, data = (self._request + data).partition(b"\n")
            self._request = line
            if complete or len(line) > _MAX_REQUEST_BYTES:
                self._greet(line)
        if self.duplex is not None:
            for item in self._lines.feed(data):
                self.duplex.receive(decode(item) if isinstance(item, bytes) else item)

    def _greet(self, line: bytes) -> None:
        try:
            request = msgspec.json.decode(line, type=ControlRequest)
        except (ValueError, RecursionError):
            request = None
        if not (
            request and hmac.compare_digest(request.secret.encode(), self._control.secret.encode())
        ):
            self._socket.abort()
            return
        self._deadline.cancel()
        if request.purpose == "join":
            project = os.fsdecode(request.project) if request.project else None
            identity = msgspec.structs.replace(OWNER, project=project, bundle=request.bundle)
            self.duplex = Duplex(self._control.service, identity, self)
            self._write(b"{}\n")
        else:
            self._socket.pause_reading()
            self._control.background.spawn(self._run_command(request.purpose))

    async def _run_command(self, purpose: str) -> None:
        try:
            self._write(encode(await self._control.commands[purpose]()) + b"\n")
        finally:
            self._socket.close()

    def eof_received(self) -> bool:
        """The client's input has ended, but it still wants the answers to what it sent."""
        if self.duplex:
            self.duplex.end_input()
        self._control.background.spawn(self.drain(DRAIN_SECONDS))
        return True

    async def drain(self, seconds: float) -> None:
        if self.duplex:
            await self.duplex.drain(seconds)
        self._writer.flush()
        self._socket.close()

    def pause_writing(self) -> None:
        self.congested = True
        self._socket.pause_reading()

    def resume_writing(self) -> None:
        self.congested = False
        self._socket.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        self._control.connections.discard(self)
        if self.duplex:
            self._control.background.spawn(self.duplex.close())


async def open_control(
    port: int, request: ControlRequest
) -> tuple[bytes, asyncio.StreamReader, asyncio.StreamWriter]:
    """The hub's reply, and the connection. Raises OSError if the hub is not there."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=MAX_UNREAD_BYTES)
    try:
        writer.write(encode(request) + b"\n")
        reply = await within(3 * _REQUEST_SECONDS, reader.readline())
        if not reply:
            raise ConnectionResetError("The hub hung up.")
    except BaseException:
        writer.close()
        raise
    return reply, reader, writer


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
        self._tell_client(self._replay.lost(_LOST))

    def _tell_client(self, lines: list[bytes]) -> None:
        for line in lines:
            self._stdio.send(line)
