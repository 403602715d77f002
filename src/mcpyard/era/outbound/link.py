"""Requests in flight on one channel: their ids, their deadlines and their responses."""

import asyncio
import math
import time
from collections.abc import Callable

from mcpyard.core.call import Call, Result
from mcpyard.core.exchange import Direction
from mcpyard.core.parking import LiveCall
from mcpyard.core.warnings import WarningLimiter
from mcpyard.core.wire_log import wire_log
from mcpyard.era.outbound.abandoned import AbandonedCalls
from mcpyard.era.outbound.channel import Channel, ProcessEnded, message_for
from mcpyard.era.vocabulary import OLD_RESOURCE_NOT_FOUND, SESSION_ONLY_METHODS
from mcpyard.wire import jsonrpc, methods
from mcpyard.wire.errors import (
    INVALID_PARAMS,
    CallTimeout,
    ConnectionFailed,
    MCPError,
    ResourceNotFound,
)
from mcpyard.wire.fields import Fields
from mcpyard.wire.jsonrpc import Incoming, Malformed, Message, RequestId

# Requests that report no progress, and are never taken for the source of a question or a log.
QUIET_METHODS = SESSION_ONLY_METHODS | {methods.DISCOVER, methods.LISTEN, *methods.LISTS}


class OpenRequest(LiveCall):
    __slots__ = ("deadline", "request_id", "timeout")

    request_id: int
    timeout: float | None  # As it was at the start, whatever later rounds bring.
    deadline: float

    def renew(self) -> None:
        timeout = self.timeout
        self.deadline = math.inf if timeout is None else time.monotonic() + timeout

    def transcribe(self, way: Direction, data: bytes) -> None:
        if (exchange := self.call.exchange) and exchange.tap:
            exchange.add(way, data)


class Link:
    """The connection that uses a link sets its `on_` callbacks."""

    def __init__(self, channel: Channel, name: str) -> None:
        self.channel = channel
        self.name = name
        self.pending: dict[RequestId, OpenRequest] = {}  # Oldest first.
        self.abandoned = AbandonedCalls()
        self.served: set[str] = set()  # Principals. Two are enough to know that there are several.
        self.signs_of_life = 0  # Responses, even late ones, and the progress of open calls.
        self.ended: asyncio.Future[ConnectionFailed] = asyncio.get_running_loop().create_future()
        self.on_message: Callable[[Message, RequestId | None], None] = lambda message, related: None
        self.on_cancel: Callable[[OpenRequest], None] = self.drop
        self.on_expiry: Callable[[], None] = lambda: None
        self.on_settled: Callable[[], None] = lambda: None
        self.revision: str | None = None  # Set once it is agreed.
        self._warnings = WarningLimiter(name, channel.redact)
        self._echo = wire_log(channel.redact)
        self._last_id = 0
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_time = math.inf

    def warn(self, text: str) -> None:
        """For anything that quotes the server, which may give away a secret, or never stop."""
        self._warnings.warn(text)

    def send(self, data: bytes, about: OpenRequest | None = None) -> None:
        """A notification or a response."""
        self.sending(data)
        if about:
            about.transcribe("toServer", data)
        self.channel.send(data)

    def sending(self, data: bytes) -> None:
        if self._echo:
            self._echo(f"{self.name} <-", data)

    def drop(self, request: OpenRequest) -> None:
        self.channel.drop(request.request_id)

    def note_caller(self, principal: str) -> None:
        if len(self.served) < 2:
            self.served.add(principal)

    def next_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def start(
        self, request_id: int, call: Call, params: Fields, headers: dict[str, str] | None = None
    ) -> OpenRequest:
        if self.ended.done():
            raise self.ending_for(call, sent=False)
        data = jsonrpc.encode_request(request_id, call.method, params)
        if len(data) > jsonrpc.MAX_MESSAGE_BYTES:
            raise jsonrpc.too_large(b"").error
        if call.method not in QUIET_METHODS:
            self.note_caller(call.caller.principal)
        request = self.pending[request_id] = OpenRequest(call, lambda: self._cancel(request_id))
        request.request_id, request.timeout = request_id, call.timeout
        request.renew()
        if request.deadline < self._alarm_time:
            self._set_alarm(request.deadline)
        self.sending(data)
        if (exchange := call.exchange) and exchange.tap:
            exchange.server_revision = self.revision
            exchange.add("toServer", data)
        self.channel.send(data, request_id, headers)
        return request

    async def request(
        self, call: Call, params: Fields, headers: dict[str, str] | None = None
    ) -> Result:
        """One of our own requests, which no question can interrupt."""
        return await self.start(self.next_id(), call, params, headers).wait() or {}

    def _cancel(self, request_id: int) -> None:
        if (request := self.pending.pop(request_id, None)) and not self.ended.done():
            self._give_up(request)
            self.on_cancel(request)
            self.on_settled()

    def _give_up(self, request: OpenRequest) -> None:
        if request.call.method not in QUIET_METHODS:
            self.abandoned.add(request.request_id, request.call.caller.principal, request.timeout)

    def _set_alarm(self, when: float) -> None:
        """One timer serves every request, as setting one for each would cost more than the call."""
        if self._alarm:
            self._alarm.cancel()
        delay = max(when - time.monotonic(), 0.005)
        self._alarm = asyncio.get_running_loop().call_later(delay, self._expire)
        self._alarm_time = when

    def _expire(self) -> None:
        now = time.monotonic()
        self._alarm_time = math.inf
        for request in [r for r in self.pending.values() if r.deadline <= now]:
            if request.open:
                request.renew()  # It is the caller who is slow.
                continue
            silence = f"gave no answer or progress for {request.timeout:g} s"
            request.abandon(
                CallTimeout(f"{self.name} {silence}; {request.call.method} was cancelled.")
            )
        soonest = min((request.deadline for request in self.pending.values()), default=math.inf)
        if soonest < math.inf:
            self._set_alarm(soonest)

    def received(self, incoming: Incoming, related: RequestId | None = None) -> None:
        if self._echo and not isinstance(incoming, list):
            self._echo(f"{self.name} ->", incoming.data)
        if isinstance(incoming, Message):
            if incoming.method is not None:
                self._dispatch(incoming, related)
            elif (request_id := incoming.request_id or related) is not None:
                if isinstance(request_id, str) and request_id.isdecimal() and len(request_id) < 20:
                    request_id = int(request_id)  # Ours, sent back as text.
                self.signs_of_life += 1
                if request := self.pending.pop(request_id, None):
                    request.transcribe("fromServer", incoming.data)
                    outcome = jsonrpc.outcome_of(incoming)
                    if isinstance(outcome, MCPError):
                        outcome = _classified(request.call, outcome)
                    request.settle(outcome)
                    self.on_settled()
                else:
                    self.abandoned.answered(request_id)
            elif incoming.error:
                self.warn(f"{self.name} reports an error: {incoming.error.message}")
        elif isinstance(incoming, list):
            for member in incoming:
                self.received(member, related)
        else:
            self._unreadable(incoming)

    def _dispatch(self, message: Message, related: RequestId | None) -> None:
        try:
            self.on_message(message, related)
        except MCPError as error:
            self.warn(f"{self.name} sent a faulty {message.method}: {error.message}")
            if message.request_id is not None:
                self.send(jsonrpc.encode_error(message.request_id, error))

    def _unreadable(self, fault: Malformed) -> None:
        reason = f"{self.name} sent a message that cannot be read. {fault.error.message}"
        if fault.is_response and fault.request_id in self.pending:
            self.pending[fault.request_id].transcribe("fromServer", fault.data)
            self.request_failed(fault.request_id, MCPError(reason))
        else:
            self.warn(reason)

    def request_failed(self, request_id: RequestId, error: MCPError) -> None:
        if request := self.pending.pop(request_id, None):
            if isinstance(error, ConnectionFailed) and error.sent and not self.ended.done():
                self._give_up(request)  # Its stream broke, which stops no server.
            request.settle(error)
            self.on_settled()

    def session_expired(self) -> None:
        self.on_expiry()

    def closed(self, error: ConnectionFailed) -> None:
        if self.ended.done():
            return
        error.message = self.channel.redact(error.message)
        error.args = (error.message,)
        if isinstance(error, ProcessEnded):
            error.served = self.served
        self.ended.set_result(error)
        if self._alarm:
            self._alarm.cancel()
        for request_id, request in list(self.pending.items()):
            self.request_failed(request_id, self.ending_for(request.call, sent=True))

    def ending_for(self, call: Call, *, sent: bool) -> ConnectionFailed:
        """Why the link ended, as this call's caller may know it."""
        ending = self.ended.result()
        return type(ending)(message_for(call.caller.principal, ending), sent=sent)

    async def close(self) -> None:
        self.closed(ConnectionFailed(f"The connection to {self.name} was closed."))
        await self.channel.close()


def _classified(call: Call, error: MCPError) -> MCPError:
    """Recognise a missing resource, which has either no code of its own or a retired one."""
    if call.method != methods.READ_RESOURCE:
        return error
    names_uri = isinstance(error.data, dict) and "uri" in error.data
    says_so = any(phrase in error.message.lower() for phrase in ("not found", "unknown resource"))
    if error.code == OLD_RESOURCE_NOT_FOUND or (
        error.code in (INVALID_PARAMS, 0) and (names_uri or says_so)
    ):
        return ResourceNotFound(str(call.param("uri")), error.message, error.data)
    return error
