"""What a transport provides for talking to a server."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

from mcpyard.wire.errors import ConnectionFailed, MCPError
from mcpyard.wire.jsonrpc import Incoming, RequestId


class HttpRefusal(ConnectionFailed):
    """The server answered with an HTTP status in place of a JSON-RPC response."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message, sent=not 400 <= status < 500)
        self.status = status


class ProcessEnded(ConnectionFailed):
    """The server's process exited. The message ends with the last that it wrote to stderr."""

    def __init__(self, summary: str, last_output: str = "", *, sent: bool = True) -> None:
        super().__init__(summary + last_output, sent=sent)
        self.summary = summary
        self.has_output = bool(last_output)
        self.served: set[str] = set()  # The principals whose calls that output may quote.


def message_for(principal: str | None, error: MCPError) -> str:
    """What a caller may be told of a failure. None is for text that any caller may get to see."""
    if isinstance(error, ProcessEnded) and error.has_output and error.served - {principal}:
        return f"{error.summary} Others use it too, so only an administrator sees its last output."
    return error.message


class StartTimeout(ConnectionFailed):
    """The server was reached or started, but did not answer."""


class SessionExpired(ConnectionFailed):
    def __init__(self) -> None:
        super().__init__("The server no longer knows our session.", sent=False)


class Receiver(Protocol):
    def received(self, incoming: Incoming, related: RequestId | None = None) -> None:
        """`related` is the request on whose stream it came, where the transport can tell."""

    def request_failed(self, request_id: RequestId, error: MCPError) -> None: ...

    def session_expired(self) -> None: ...

    def closed(self, error: ConnectionFailed) -> None: ...


class Channel(ABC):
    stream_per_request = False  # Requests carry headers, and each reply has its own stream.
    predates_stateless = False  # No stateless server offers this transport, so probing is futile.

    redact: Callable[[str], str] = staticmethod(str)  # Masks secrets in what the server says.

    @abstractmethod
    async def open(self, receiver: Receiver) -> None: ...

    @abstractmethod
    def send(
        self,
        data: bytes,
        request_id: RequestId | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        """Never blocks: failures go to the receiver. Without `headers`, the session's are used."""

    @abstractmethod
    async def close(self) -> None: ...

    def drop(self, request_id: RequestId) -> None:  # noqa: B027
        """Stop reading the stream of this request, if it has one."""

    def has_unread_input(self) -> bool:
        """Whether the server is known not to have read what it was sent, as while it starts."""
        return False

    def last_output(self) -> str:
        """What the server last said outside the protocol, as a sentence to append to an error."""
        return ""

    async def establish(self, version: str, initialized: bytes) -> None:
        """Send the message that ends the handshake, ahead of all that follow."""
        self.send(initialized)
