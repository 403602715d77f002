"""The door by which this machine's `mcpyard` commands reach a running hub.

It is a socket on loopback with the framing of stdio, so that `connect` can copy bytes and needs no
HTTP library. The first line must carry a secret that only the hub's owner can read.
"""

import asyncio
import hmac
import os
from collections.abc import Awaitable, Callable
from typing import Any, Literal, cast

import msgspec
from msgspec import Struct

from mcpyard.core.background import Background, within
from mcpyard.core.caller import OWNER
from mcpyard.era.inbound.duplex import Duplex
from mcpyard.era.inbound.service import Service
from mcpyard.transport.pipes import DRAIN_SECONDS, MAX_UNREAD_BYTES, LineWriter
from mcpyard.wire.fields import encode
from mcpyard.wire.jsonrpc import decode
from mcpyard.wire.lines import LineSplitter

_MAX_REQUEST_BYTES = 64 * 1024
_REQUEST_SECONDS = 5
_MAX_CONNECTIONS = 1024


Purpose = Literal["join", "status", "refresh", "stop", "link"]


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
