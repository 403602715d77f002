"""The few pieces of ASGI that the MCP endpoints need. A framework would double their cost."""

from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any

from mcpyard.wire.errors import INVALID_REQUEST, MCPError
from mcpyard.wire.jsonrpc import MAX_MESSAGE_BYTES, TOO_LARGE, RequestId, encode_error

if TYPE_CHECKING:
    from mcpyard.core.caller import Identity
    from mcpyard.transport.http.leases import Hold

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]
Headers = Sequence[tuple[bytes, bytes]]

_JSON_TYPE = (b"content-type", b"application/json")


class HttpError(MCPError):
    """Ends a request with an HTTP status, and the reason as a JSON-RPC error."""

    def __init__(
        self,
        status: int,
        reason: str | MCPError,
        request_id: RequestId | None = None,
        headers: Headers = (),
    ) -> None:
        error = MCPError(reason, INVALID_REQUEST) if isinstance(reason, str) else reason
        super().__init__(error.message, error.code, error.data)
        self.status = status
        self.request_id = request_id
        self.headers = headers

    @property
    def body(self) -> bytes:
        return encode_error(self.request_id, self)

    def answering(self, request_id: RequestId | None) -> "HttpError":
        """A copy, for one of the many requests that it may end."""
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self), request_id=request_id)
        return twin


class Disconnected(MCPError):
    def __init__(self) -> None:
        super().__init__("The client left before its request was complete.")


class Request:
    __slots__ = ("headers", "hold", "identity", "receive", "scope", "send")

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.receive = receive
        self.send = send
        self.identity: Identity | None = None  # As soon as it is known, even if it is then refused.
        self.hold: Hold | None = None  # Set if its token can end.
        pairs = scope["headers"]
        self.headers: dict[str, str] = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in pairs
        }
        if len(self.headers) < len(pairs):
            # Repeats are joined as HTTP says, so that no check sees just one of two values.
            repeated: dict[str, list[str]] = {}
            for name, value in pairs:
                repeated.setdefault(name.decode("latin-1"), []).append(value.decode("latin-1"))
            self.headers = {name: ", ".join(values) for name, values in repeated.items()}

    @property
    def path(self) -> str:
        """Below the mount point, without a closing slash."""
        path: str = self.scope["path"]
        return path.removeprefix(self.scope.get("root_path", "")).rstrip("/")

    async def json_body(self) -> bytes:
        kind = self.headers.get("content-type", "")
        if not kind.lower().startswith("application/json"):
            raise HttpError(415, "Send the message with Content-Type: application/json.")
        declared = self.headers.get("content-length", "")
        if len(declared) > 7 and declared.isdecimal() and int(declared[:20]) > MAX_MESSAGE_BYTES:
            raise HttpError(413, TOO_LARGE)
        chunks, size = [], 0
        while True:
            event = await self.receive()
            if event["type"] != "http.request":
                raise Disconnected
            chunk = event.get("body", b"")
            chunks.append(chunk)
            size += len(chunk)
            if size > MAX_MESSAGE_BYTES:
                raise HttpError(413, TOO_LARGE)
            if not event.get("more_body"):
                return b"".join(chunks)

    async def reply(self, status: int, body: bytes = b"", headers: Headers = ()) -> None:
        """Send a JSON body, or none."""
        head = [_JSON_TYPE, *headers] if body else [*headers]
        if status != 204:
            head.append((b"content-length", b"%d" % len(body)))
        await self.send({"type": "http.response.start", "status": status, "headers": head})
        await self.send({"type": "http.response.body", "body": body})

    async def disconnected(self) -> None:
        while (await self.receive())["type"] != "http.disconnect":
            pass
