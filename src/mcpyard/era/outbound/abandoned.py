"""Calls that we gave up, and on which the server may still be working.

A server may ignore a cancellation, and one that obeys it need not answer. So a call counts as open
until its response comes, or until it has shown no sign of life for a long time.
"""

import time

from msgspec import Struct

from mcpyard.wire.jsonrpc import RequestId

_SILENT_SECONDS = 600.0
_MAX_CALLS = 256


class _Abandoned(Struct):
    principal: str | None  # None for the calls of several.
    patience: float
    last_sign: float


class AbandonedCalls:
    def __init__(self) -> None:
        self._calls: dict[RequestId | None, _Abandoned] = {}  # None stands for all that overflowed.

    def add(self, request_id: RequestId, principal: str, timeout: float | None) -> None:
        self._forget_silent()
        call = _Abandoned(principal, max(timeout or 0, _SILENT_SECONDS), time.monotonic())
        if len(self._calls) < _MAX_CALLS:
            self._calls[request_id] = call
            return
        merged = self._calls.setdefault(None, call)
        merged.patience, merged.last_sign = max(merged.patience, call.patience), call.last_sign
        if merged.principal != principal:
            merged.principal = None

    def answered(self, request_id: RequestId) -> None:
        self._calls.pop(request_id, None)

    def progressed(self, request_id: RequestId | None) -> None:
        if call := self._calls.get(request_id) or self._calls.get(None):
            call.last_sign = time.monotonic()

    def renew_all(self) -> None:
        """The server said something that any of them may have caused."""
        self._forget_silent()
        now = time.monotonic()
        for call in self._calls.values():
            call.last_sign = now

    def has_others_than(self, principal: str) -> bool:
        self._forget_silent()
        return any(call.principal != principal for call in self._calls.values())

    def _forget_silent(self) -> None:
        if self._calls:
            now = time.monotonic()
            self._calls = {n: c for n, c in self._calls.items() if now < c.last_sign + c.patience}
