"""Turning what happened into rows, with secrets masked and every part bounded."""

import os
import time
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec

from mcpyard.core.call import Call, InputRequired, Outcome
from mcpyard.core.caller import Identity
from mcpyard.core.exchange import Event, Exchange
from mcpyard.core.masking import Masker
from mcpyard.store.audit import AuditRow
from mcpyard.wire import methods
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import Fields, as_raw, field

KINDS = {methods.CALL_TOOL: "tool", methods.READ_RESOURCE: "resource", methods.GET_PROMPT: "prompt"}

_TEXT_LENGTH = 1000
_DETAILS_LENGTH = 32 * 1024


class RowFormatter:
    def __init__(self, masker: Masker, argument_bytes: int) -> None:
        self._masker = masker
        self._known = masker.literals  # What the cache was filled under.
        self._argument_bytes = argument_bytes
        self._familiar = lru_cache(maxsize=1024)(self._describe)

    def of_round(
        self,
        call: Call,
        exchange: Exchange,
        forwarded: tuple[str, Fields] | None,
        outcome: Outcome | MCPError | None,
    ) -> tuple[AuditRow, Any]:
        """The row, and the arguments to be masked: those that the server got, if any."""
        params, caller, verdict = call.params, call.caller, exchange.verdict or "running"
        method, sent = forwarded or (call.method, params)
        kind, notes = KINDS.get(method), tuple(exchange.notes[exchange.earlier_notes :])
        asked = bytes(as_raw(params.get("name", params.get("uri")) if kind else call.method))
        client = str(caller.info.get("name", "")) if caller.info else ""
        if self._known is not self._masker.literals:
            self._known = self._masker.literals
            self._familiar.cache_clear()
        describe = self._familiar if len(asked) + len(client) < _TEXT_LENGTH else self._describe
        principal, client, server, name, details = describe(
            kind, caller.identity, client, asked, exchange.server, exchange.target, notes
        )
        row = AuditRow(
            int(exchange.round_began * 1e6),
            exchange.id,
            kind or "request",
            principal,
            name,
            "started" if verdict == "running" else verdict,
            exchange.round,
            client,
            server,
            0 if verdict == "running" else int((time.perf_counter() - exchange.round_tick) * 1e6),
            "" if verdict == "ok" else self.text(_reason(outcome)),
            "",
            details,
        )
        return row, sent.get("arguments") if kind else sent

    def _describe(
        self,
        kind: str | None,
        identity: Identity,
        client: str,
        asked: bytes,
        server: str | None,
        target: str | None,
        notes: tuple[str, ...],
    ) -> tuple[str, ...]:
        """The part of a record that is the same for many calls."""
        name = called = ""
        with suppress(ValueError):
            name = called = msgspec.json.decode(asked, type=str)
        if kind and target:
            name = target if kind == "resource" else f"{server}{methods.SEPARATOR}{target}"
        given = {"calledAs": called != name and called, "bundle": identity.bundle, "notes": notes}
        details = self._details({key: value for key, value in given.items() if value})
        return *map(self.text, (identity.principal, client, server or "", name)), details

    def of_event(self, event: Event) -> AuditRow:
        """Of its details, `server` and `reason` have columns of their own."""
        details = dict(event.details)
        server, reason = details.pop("server", ""), str(details.pop("reason", None) or "")
        who, what = event.principal, event.subject
        row = self.row(event.kind, who, what, event.outcome, reason, details=details)
        row.id, row.server = event.exchange_id or row.id, self.text(server)
        return row

    def row(
        self,
        kind: str,
        principal: str,
        name: str,
        outcome: str,
        reason: str = "",
        *,
        arguments: Any = None,
        details: dict[str, Any] | None = None,
    ) -> AuditRow:
        return AuditRow(
            time=time.time_ns() // 1000,
            id=os.urandom(8).hex(),
            kind=kind,
            principal=self.text(principal),
            name=self.text(name),
            outcome=self.text(outcome),
            reason=self.text(reason),
            arguments=self.arguments(arguments),
            details=self._details(details),
        )

    def arguments(self, arguments: Any) -> str:
        if arguments is None or not self._argument_bytes:
            return ""
        return self._masker.json(arguments, self._argument_bytes)

    def _details(self, details: dict[str, Any] | None) -> str:
        return self._masker.json(details, _DETAILS_LENGTH) if details else ""

    def text(self, text: str) -> str:
        return self._masker.text(text, _TEXT_LENGTH).replace("\0", "\N{SYMBOL FOR NULL}")


def _reason(outcome: Outcome | MCPError | None) -> str:
    if isinstance(outcome, MCPError):
        return outcome.message
    if isinstance(outcome, InputRequired):
        return ", ".join(sorted({question.method for question in outcome.questions.values()}))
    with suppress(MCPError, ValueError, RecursionError):
        blocks = field(outcome or {}, "content", list[dict[str, Any]], [])
        return next((str(block["text"]) for block in blocks if "text" in block), "")
    return ""
