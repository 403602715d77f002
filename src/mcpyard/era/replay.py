"""What a client has set up on a two-way stream, so that another hub can be told the same."""

import os

from mcpyard.core.subscriptions import ALL_CHANGES, Interests
from mcpyard.era import vocabulary as words
from mcpyard.wire import jsonrpc, methods
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import Fields, RawFields, field
from mcpyard.wire.jsonrpc import Incoming, Message, RequestId


class SessionReplay:
    """Shown every message in both directions. It understands no more of them than it must."""

    def __init__(self) -> None:
        self._pending: dict[RequestId, Message] = {}
        self._questions: set[RequestId] = set()
        self._setup: dict[tuple[str, str | None], Fields] = {}  # In the order to send again.
        self._listens: dict[RequestId, bytes] = {}
        self._acknowledged: set[RequestId] = set()
        self._own_ids = f"replay-{os.urandom(4).hex()}-"

    def needs_a_hub(self, incoming: Incoming) -> bool:
        """Whether this is worth starting one for. A ping must not undo `mcpyard stop`."""
        if not isinstance(incoming, Message):
            return True
        return incoming.request_id is not None and incoming.method not in (None, words.PING)

    def answer_alone(self, incoming: Incoming) -> list[bytes]:
        if isinstance(incoming, Message) and incoming.method == words.PING:
            return (
                []
                if incoming.request_id is None
                else [jsonrpc.encode_result(incoming.request_id, {})]
            )
        self.from_client(incoming, b"")
        return []

    def refuse(self, incoming: Incoming, error: MCPError) -> list[bytes]:
        ids = [message.request_id for message in _messages(incoming) if message.method]
        return [jsonrpc.encode_error(key, error) for key in ids if key is not None]

    def closing(self) -> None:
        """The client's input has ended, so from here on the end of a listen is its real end."""
        self._listens.clear()

    def from_client(self, incoming: Incoming, data: bytes) -> None:
        for message in _messages(incoming):
            request_id = message.request_id
            if message.method is None:
                self._questions.discard(request_id or 0)
            elif message.method == methods.LISTEN and request_id is not None:
                self._listens[request_id] = data
            elif request_id is not None:
                keep = message.method in words.SESSION_ONLY_METHODS
                self._pending[request_id] = message if keep else Message("2.0")
            elif message.method == methods.CANCELLED:
                cancelled = jsonrpc.id_in(message.params, "requestId")
                self._pending.pop(cancelled, None)
                self._listens.pop(cancelled, None)
                self._acknowledged.discard(cancelled)

    def from_hub(self, incoming: Incoming) -> list[bytes] | None:
        """What the client gets in place of this message, or None if it gets the message."""
        for message in _messages(incoming):
            request_id = message.request_id
            if message.method == methods.ACKNOWLEDGED:
                return self._acknowledgement(message.params or {})
            if message.method == methods.CANCELLED:
                self._questions.discard(jsonrpc.id_in(message.params, "requestId"))
            elif request_id is None:
                continue
            elif message.method is not None:
                self._questions.add(request_id)
            elif str(request_id).startswith(self._own_ids):
                return []
            elif request_id in self._listens:
                if message.error is None:
                    return []  # The hub is stopping; the next one takes the listen over.
                del self._listens[request_id]
            elif (request := self._pending.pop(request_id, None)) and message.error is None:
                self._took_effect(request)
        return None

    def _took_effect(self, request: Message) -> None:
        params: Fields = request.params or {}
        if request.method == words.INITIALIZE:
            self._setup = {(words.INITIALIZE, None): params}
        elif request.method in (words.SET_LEVEL, words.SUBSCRIBE):
            self._setup[request.method, field(params, "uri", str)] = params
        elif request.method == words.UNSUBSCRIBE:
            self._setup.pop((words.SUBSCRIBE, field(params, "uri", str)), None)

    def _acknowledgement(self, params: Fields) -> list[bytes] | None:
        """The client saw the first. A later one means a gap, in which anything may have changed."""
        meta = field(params, "_meta", RawFields, {})
        listen_id = jsonrpc.id_in(meta, words.SUBSCRIPTION_ID)
        if listen_id not in self._acknowledged:
            self._acknowledged.add(listen_id)
            return None
        return _changes(Interests.of(params), {"_meta": meta})

    def lost(self, reason: str) -> list[bytes]:
        """For the client: an error for each open request, and the end of each open question."""
        errors = [jsonrpc.encode_error(key, MCPError(reason)) for key in self._pending]
        withdrawals = [
            jsonrpc.encode_notification(methods.CANCELLED, {"requestId": key})
            for key in self._questions
        ]
        self._pending.clear()
        self._questions.clear()
        return withdrawals + errors

    def rejoined(self) -> tuple[list[bytes], list[bytes]]:
        """What to send the new hub, and what to send the client."""
        to_hub = []
        for number, ((method, _), params) in enumerate(self._setup.items()):
            to_hub.append(jsonrpc.encode_request(f"{self._own_ids}{number}", method, params))
            if method == words.INITIALIZE:
                to_hub.append(jsonrpc.encode_notification(words.INITIALIZED, {}))
        uris = tuple(uri for _, uri in self._setup if uri is not None)
        to_client = _changes(Interests(ALL_CHANGES.changes, uris), {}) if self._setup else []
        return [*to_hub, *self._listens.values()], to_client


def _messages(incoming: Incoming) -> list[Message]:
    members = incoming if isinstance(incoming, list) else [incoming]
    return [member for member in members if isinstance(member, Message)]


def _changes(interests: Interests, extra: Fields) -> list[bytes]:
    return [jsonrpc.encode_notification(m, params | extra) for m, params in interests.everything()]
