"""Serving a client that has a session: the handshake, pushed questions and standing listens."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from mcpyard.core.call import (
    Call,
    Caller,
    Direction,
    Exchange,
    Identity,
    Question,
    Result,
    client_label,
    result_of,
)
from mcpyard.core.questions import carry_through, refusal, supports
from mcpyard.core.subscriptions import ALL_CHANGES, MAX_WATCHED, Interests, Subscription
from mcpyard.era import revisions as words
from mcpyard.era.inbound.service import (
    MessageSink,
    Notifier,
    Service,
    TappedSink,
    as_error,
    checked_level,
    exchange_of,
    is_given_up,
)
from mcpyard.era.revisions import NEWEST, NEWEST_WITH_SESSIONS, WITH_SESSIONS, Revision
from mcpyard.era.translate import (
    downgrade_result,
    pushed_params,
    upgrade_answer,
    usable_capabilities,
)
from mcpyard.wire import errors, jsonrpc, methods
from mcpyard.wire.errors import MCPError, ResourceNotFound
from mcpyard.wire.fields import Fields, field, present, required
from mcpyard.wire.jsonrpc import Malformed, Message, RequestId
from mcpyard.wire.types import Root

MAX_RUNNING = 4096
_ROOTS_SECONDS = 2
_STATELESS_ONLY = methods.TASK_METHODS | {methods.DISCOVER, methods.LISTEN}


class _Announcing:
    def __init__(self, standing: MessageSink, send: Callable[[bytes], None]) -> None:
        self._standing = standing
        self._send = send

    @property
    def congested(self) -> bool:
        return self._standing.congested

    def send(self, data: bytes) -> None:
        self._send(data)


class Session:
    """`standing` takes the messages that belong to no request."""

    def __init__(self, service: Service, identity: Identity, standing: MessageSink) -> None:
        self.service = service
        self.caller = Caller(identity)
        self.revision: Revision | None = None
        self.running: dict[RequestId, asyncio.Task[Any]] = {}
        self._client: str | None = None
        self._standing = standing
        self._log_level = "debug"  # Until the client chooses, it hears all that a server says.
        self._asked: dict[RequestId, tuple[asyncio.Future[Fields | MCPError], MessageSink]] = {}
        # A late answer that was meant for an earlier session must not fit a question of this one.
        self._last_question = int.from_bytes(os.urandom(3)) * 64
        self._listens: dict[str | None, Subscription] = {}  # By URI; None is for list changes.
        self._roots_known = True
        self._learning: asyncio.Task[None] | None = None
        self._learning_until = 0.0
        self._has_forwarded = False

    def admit(self, request_id: RequestId, request: Message) -> MCPError | None:
        """Why this request cannot start now, or None. The transport then enters it in `running`."""
        if request_id in self.running:
            return MCPError(f"Request id {request_id!r} is still in use.", errors.INVALID_REQUEST)
        if len(self.running) >= MAX_RUNNING:
            return MCPError(f"{MAX_RUNNING} requests are already running, which is the limit.")
        return self.service.refusal(request)

    async def respond(self, request_id: RequestId, request: Message, sink: MessageSink) -> bytes:
        method = request.method or ""
        params: Fields = request.params or {}
        if exchange := self._transcribe(request.data):
            sink = TappedSink(sink, exchange)
        try:
            if method in words.SESSION_ONLY_METHODS or self.revision is None:
                result = await self._manage(method, params, sink)
            else:
                result = await self._forward(method, params, sink)
                result = downgrade_result(self.revision, method, result)
            response, failed = jsonrpc.encode_result(request_id, result), False
        except (Exception, asyncio.CancelledError) as failure:
            if is_given_up(failure):
                if exchange:
                    exchange.cancel()
                raise
            error = as_error(failure, method)
            if isinstance(error, ResourceNotFound):
                error = MCPError(error.message, words.OLD_RESOURCE_NOT_FOUND, error.data)
            response, failed = jsonrpc.encode_error(request_id, error), True
        if exchange:
            exchange.end(response, failed=failed)
        return response

    def _transcribe(self, data: bytes, way: Direction = "fromClient") -> Exchange | None:
        tap = self.service.tap
        if tap is None or tap.is_paused:
            return None
        revision = self.revision.name if self.revision else None
        return tap.begin(self.caller.identity, self._client, revision, data, way)

    def turn_away(
        self, message: Message | Malformed, request_id: RequestId | None, error: MCPError
    ) -> bytes:
        """The response to a message that is not served."""
        response = jsonrpc.encode_error(request_id, error)
        if exchange := self._transcribe(message.data):
            exchange.end(response, failed=True)
        return response

    def accept(self, message: Message | Malformed) -> None:
        """Take a notification, or the client's response to a question."""
        if isinstance(message, Malformed):
            self._answered(message, message.error)
            return
        if message.method is None:
            self._answered(message, jsonrpc.outcome_of(message))
            return
        if exchange := self._transcribe(message.data):
            exchange.end()
        if message.method == methods.CANCELLED:
            if task := self.running.pop(jsonrpc.id_in(message.params, "requestId"), None):
                task.cancel()
        elif message.method == words.ROOTS_CHANGED:
            self._roots_known = not self._should_learn_roots()

    def stop_listening(self) -> None:
        for listen in self._listens.values():
            listen.cancel()
        self._listens.clear()

    def close(self) -> None:
        if self._learning:
            self._learning.cancel()
        self.stop_listening()
        while self.running:
            self.running.popitem()[1].cancel()
        self.service.on_leave(self.caller.identity)

    async def _manage(self, method: str, params: Fields, sink: MessageSink) -> Result:
        if method == words.PING:
            return {}
        if method == words.INITIALIZE:
            return await self._initialize(params, exchange_of(sink))
        if self.revision is None:
            raise MCPError(
                f"Send `initialize` first, or put `{words.PROTOCOL_VERSION}` ({NEWEST.name}) and "
                f"`{words.CLIENT_CAPABILITIES}` in `params._meta`.",
                errors.INVALID_PARAMS,
            )
        if method == words.SET_LEVEL:
            self._log_level = checked_level(field(params, "level", str))
            await self._listen_for_changes()
        elif method == words.SUBSCRIBE:
            await self._learn_roots(sink)
            await self._subscribe(required(params, "uri", str))
        elif method == words.UNSUBSCRIBE:
            if listen := self._listens.pop(required(params, "uri", str), None):
                await listen.close()
        else:
            raise errors.unknown_method(method)
        return {}

    async def _initialize(self, params: Fields, exchange: Exchange | None) -> Result:
        revision = WITH_SESSIONS.get(required(params, "protocolVersion", str), NEWEST_WITH_SESSIONS)
        capabilities = usable_capabilities(revision, field(params, "capabilities", dict, {}))
        # Tasks are followed on this client's behalf, whatever it declares.
        capabilities.pop("tasks", None)
        if "extensions" in capabilities:
            extensions = capabilities["extensions"] = field(capabilities, "extensions", dict, {})
            extensions.pop(methods.TASKS_EXTENSION, None)
        self.caller = Caller(self.caller.identity, capabilities, field(params, "clientInfo", dict))
        self._client = client_label(self.caller.info)
        if exchange:
            exchange.client, exchange.revision = self._client, revision.name
        discover = Call(methods.DISCOVER, {}, self.caller, exchange=exchange)
        found = await result_of(self.service.handler, discover)
        offered = field(found, "capabilities", dict, {}).copy()
        extensions = field(offered, "extensions", dict, {})
        offered["extensions"] = {
            k: v for k, v in extensions.items() if k != methods.TASKS_EXTENSION
        }
        if not offered["extensions"]:
            del offered["extensions"]
        self.stop_listening()
        self.revision = revision
        self._roots_known = not self._should_learn_roots()
        await self._listen_for_changes()
        return present(
            protocolVersion=revision.name,
            capabilities=offered,
            serverInfo=self.service.info,
            instructions=field(found, "instructions", str),
        )

    async def _forward(self, method: str, params: Fields, sink: MessageSink) -> Result:
        if method in _STATELESS_ONLY:
            raise errors.unknown_method(method)
        if not self._roots_known or self._learning:
            await self._learn_roots(sink)
        self._has_forwarded = True
        meta = token = None
        if "_meta" in params:
            meta = field(params, "_meta", dict, {})
            token = meta.pop(words.PROGRESS_TOKEN, None)
            del params["_meta"]
        if not words.CONTINUATIONS.isdisjoint(params):
            # We declare no tasks, and a new server would take the rest for answers that we checked.
            params = {key: value for key, value in params.items() if key not in words.CONTINUATIONS}
        emit = Notifier(sink, token, self._log_level).emit
        call = Call(method, params, self.caller, meta or None, emit, self._log_level)
        call.exchange = exchange_of(sink)
        return await carry_through(self.service.handler, call, partial(self._ask, sink))

    async def _ask(self, sink: MessageSink, question: Question) -> Fields:
        assert self.revision is not None
        if reason := refusal(self.caller, question):
            raise reason
        self._last_question += 1
        question_id = self._last_question
        params = pushed_params(self.revision, question)
        reply: asyncio.Future[Fields | MCPError] = asyncio.get_running_loop().create_future()
        self._asked[question_id] = reply, sink
        sink.send(jsonrpc.encode_request(question_id, question.method, params))
        try:
            answer = await reply
        except asyncio.CancelledError:
            sink.send(jsonrpc.encode_notification(methods.CANCELLED, {"requestId": question_id}))
            raise
        finally:
            del self._asked[question_id]
        if isinstance(answer, MCPError):
            raise answer
        return upgrade_answer(self.revision, question, answer)

    def _answered(self, message: Message | Malformed, answer: Fields | MCPError) -> None:
        if message.request_id not in self._asked:
            if exchange := self._transcribe(message.data):
                exchange.end()
            return
        reply, sink = self._asked[message.request_id]
        if exchange := exchange_of(sink):
            exchange.add("fromClient", message.data)
        if not reply.done():
            reply.set_result(answer)

    def _announce(self, data: bytes) -> None:
        """Send what belongs to no request."""
        if exchange := self._transcribe(data, "toClient"):
            exchange.end()
        self._standing.send(data)

    async def _subscribe(self, uri: str) -> None:
        if len(self._listens) > MAX_WATCHED:
            reason = f"At most {MAX_WATCHED} resources can be watched."
            raise MCPError(reason, errors.INVALID_PARAMS)
        if uri not in self._listens or self._listens[uri].task.done():
            self._start_listening(uri)
        while listen := self._listens.get(uri):  # A change of roots may replace it meanwhile.
            with suppress(MCPError):
                if (await listen.accepted()).uris:
                    return
            if self._listens.get(uri) is listen:
                self._listens.pop(uri).cancel()
                reason = f"No server here reports changes to {uri}."
                raise listen.error or MCPError(reason, errors.INVALID_PARAMS)

    def _start_listening(self, uri: str | None) -> Subscription:
        wanted = ALL_CHANGES if uri is None else Interests(uris=(uri,))
        level = self._log_level if uri is None else None
        emit = Notifier(_Announcing(self._standing, self._announce), None, level).emit
        call = Call(methods.LISTEN, wanted.as_params(), self.caller, None, emit, level)
        if earlier := self._listens.get(uri):
            earlier.cancel()
        listen = self._listens[uri] = Subscription(self.service.handler, call)
        return listen

    async def _listen_for_changes(self) -> None:
        with suppress(MCPError):  # A handler need not have any to tell.
            await self._start_listening(None).accepted()

    def _should_learn_roots(self) -> bool:
        wanted = self.service.wants_roots and self.caller.identity.local
        return wanted and supports(self.caller, "roots")

    async def _learn_roots(self, sink: MessageSink) -> None:
        """Requests wait a moment for the answer. One that comes later still counts."""
        if not self._roots_known:
            self._roots_known = True
            if self._learning:
                self._learning.cancel()
            self._learning = asyncio.create_task(self._adopt_roots(sink))
            self._learning_until = time.monotonic() + _ROOTS_SECONDS
        if self._learning and not self._learning.done():
            await asyncio.wait([self._learning], timeout=self._learning_until - time.monotonic())

    async def _adopt_roots(self, sink: MessageSink) -> None:
        roots = self.caller.roots
        with suppress(MCPError):
            answer = await self._ask(sink, Question(methods.LIST_ROOTS))
            roots = tuple((r.uri, r.name) for r in field(answer, "roots", list[Root], []))
        if roots != self.caller.roots:
            self._become(replace(self.caller, roots=roots))

    def widen(self, identity: Identity) -> None:
        """The same caller goes on with a token that allows more."""
        self._become(replace(self.caller, identity=identity))

    def _become(self, caller: Caller) -> None:
        self.caller = caller
        for uri in list(self._listens):
            self._start_listening(uri)
        if self._has_forwarded:  # What it has listed so far was listed for the caller that it was.
            for method, params in ALL_CHANGES.everything():
                self._announce(jsonrpc.encode_notification(method, params))
