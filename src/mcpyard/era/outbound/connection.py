"""What connections to servers of both eras have in common."""

import logging
from abc import ABC, abstractmethod
from typing import Any

import msgspec
from msgspec import Struct

from mcpyard.core.call import Call, Outcome, Result
from mcpyard.core.parking import Parking
from mcpyard.era.outbound.link import QUIET_METHODS, Link, OpenRequest
from mcpyard.era.revisions import Revision
from mcpyard.era.vocabulary import PROGRESS_TOKEN
from mcpyard.wire import methods
from mcpyard.wire.errors import CallTimeout, ConnectionFailed, MCPError
from mcpyard.wire.fields import Fields, RawFields, field
from mcpyard.wire.jsonrpc import RequestId, encode_notification, id_in

log = logging.getLogger("mcpyard")


class ClientOptions(Struct):
    """How we present ourselves to a server."""

    info: dict[str, Any]
    capabilities: dict[str, Any] = {}  # Told once to an old server; a new one gets each caller's.
    roots: list[Fields] | None = None  # If given, we answer `roots/list` ourselves.
    # It outlives a connection, so that a retry after a crash learns what became of its call.
    parking: Parking = msgspec.field(default_factory=Parking)


class Connection(ABC):
    """A server, as a `Handler`."""

    revision: Revision
    discovery: Result  # What `server/discover` returns, or would.

    def __init__(self, link: Link, options: ClientOptions) -> None:
        self.link = link
        self._options = options
        self._heirs: dict[RequestId, RequestId] = {}  # By the token that outlives its own request.

    @abstractmethod
    async def __call__(self, call: Call) -> Outcome: ...

    @property
    def capabilities(self) -> dict[str, Any]:
        return field(self.discovery, "capabilities", dict, {})

    @property
    def busy(self) -> bool:
        """Whether a call is open, parked ones included."""
        return bool(self.open_calls())

    async def probe(self, timeout: float) -> None:
        """Raises unless the server answers. An error of its own is an answer too."""
        try:
            await self._cheapest_request(timeout)
        except (ConnectionFailed, CallTimeout):
            raise
        except MCPError:
            return

    @abstractmethod
    async def _cheapest_request(self, timeout: float) -> object: ...

    async def close(self) -> None:
        await self.link.close()

    @staticmethod
    def _meta(call: Call, request_id: int) -> dict[str, Any]:
        """Progress is asked for even if the caller ignores it, since it renews our deadline."""
        meta = dict(call.meta) if call.meta else {}
        if call.method not in QUIET_METHODS:
            meta[PROGRESS_TOKEN] = request_id
        return meta

    def _announce_cancellation(self, request: OpenRequest) -> None:
        cancelled = encode_notification(methods.CANCELLED, {"requestId": request.request_id})
        self.link.send(cancelled, request)
        self.link.drop(request)

    def _relay_progress(self, params: Fields, data: bytes) -> None:
        token = id_in(params, PROGRESS_TOKEN)
        request_id = self._heirs.get(token, token)
        if request := self.link.pending.get(request_id):
            self.link.signs_of_life += 1
            del params[PROGRESS_TOKEN]
            request.transcribe("fromServer", data)
            request.renew()
            request.emit(methods.PROGRESS, params)
        else:
            self.link.abandoned.progressed(request_id)

    def open_calls(self, related: RequestId | None = None) -> list[OpenRequest]:
        """The calls that a message may belong to, oldest first."""
        if related is not None:
            return [self.link.pending[related]] if related in self.link.pending else []
        return [r for r in self.link.pending.values() if r.call.method not in QUIET_METHODS]

    def _is_contested(self, calls: list[OpenRequest], related: RequestId | None) -> bool:
        """Whether a message that came during these calls may be another user's than the first's."""
        if related is not None:
            return False
        if not calls:
            self.link.abandoned.renew_all()
            return False
        principal = calls[0].call.caller.principal
        others = any(request.call.caller.principal != principal for request in calls)
        return others or self.link.abandoned.has_others_than(principal)

    def _relay_to_caller(
        self, method: str, params: Fields, related: RequestId | None, data: bytes
    ) -> bool:
        """Pass on a notification that names no request. False if it came outside any call."""
        calls = self.open_calls(related)
        contested = self._is_contested(calls, related)
        if not calls:
            return False
        if contested or any(other.call.caller != calls[0].call.caller for other in calls):
            log.debug(
                "%s: %s is dropped, as several clients have calls open.", self.link.name, method
            )
            return True
        first = calls[0]
        if method == methods.LOG:
            level = field(params, "level", str, "info")
            calls = [request for request in calls if request.call.wants_log(level)]
        (calls[0] if calls else first).transcribe("fromServer", data)
        if calls:
            calls[0].emit(method, params)
        return True


def strip_meta(fields: Fields, key: str) -> Any:
    """Remove a key that concerns only this leg of the trip, and return its value."""
    meta = field(fields, "_meta", RawFields, {})
    value = meta.pop(key, None)
    if meta:
        fields["_meta"] = meta
    else:
        del fields["_meta"]
    return value
