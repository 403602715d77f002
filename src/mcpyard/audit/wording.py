"""Turning what happened into rows, with secrets masked and every part bounded."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from mcpyard.core.call import InputRequired
from mcpyard.core.exchange import Event, Exchange
from mcpyard.core.masking import Masker
from mcpyard.store.audit import Row
from mcpyard.wire import methods
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import Fields, field

KINDS = {methods.CALL_TOOL: "tool", methods.READ_RESOURCE: "resource", methods.GET_PROMPT: "prompt"}

_TEXT_LENGTH = 1000
_DETAILS_LENGTH = 32 * 1024


class Wording:
    def __init__(self, secrets: Iterable[str], argument_bytes: int) -> None:
        self._masker = Masker(secrets)
        self._argument_bytes = argument_bytes
        self._familiar = lru_cache(maxsize=1024)(self.text)

    def of_exchange(self, exchange: Exchange, outcome: str) -> Row:
        """The name and arguments are those that the server got, if it got any."""
        call, server, target = exchange.call, exchange.server or "", exchange.target
        sent = exchange.forwarded or call
        kind = KINDS.get(sent.method, "request")
        details: dict[str, Any] = {}
        arguments: Any
        if kind == "request":
            name, arguments = call.method, sent.params
        else:
            name = asked = _string(call.params, "uri" if "uri" in call.params else "name")
            arguments = sent.params.get("arguments")
            if target:
                name = target if kind == "resource" else f"{server}__{target}"
                if name != asked:
                    details["calledAs"] = asked
        caller = call.caller
        if caller.identity.bundle:
            details["bundle"] = caller.identity.bundle
        if exchange.notes:
            details["notes"] = exchange.notes
        return Row(
            time=int(exchange.began * 1e6),
            id=exchange.id,
            round=exchange.round,
            kind=kind,
            principal=self._label(caller.identity.principal),
            client=self._label(str(caller.info.get("name", ""))) if caller.info else "",
            server=self._label(server),
            name=self._label(name),
            outcome=outcome,
            duration=int(exchange.seconds * 1e6),
            reason="" if outcome == "ok" else self.text(_reason(exchange)),
            arguments=self._arguments(arguments),
            details=self._masker.json(details, _DETAILS_LENGTH) if details else "",
        )

    def of_event(self, event: Event) -> Row:
        details = dict(event.details)
        arguments = details.pop("arguments", None)
        row = self.row(event.kind, event.principal, event.subject, event.outcome, details=details)
        row.id, row.arguments = event.exchange_id or row.id, self._arguments(arguments)
        server, separator, _ = row.name.partition(methods.SEPARATOR)
        row.server = server if separator else ""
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
    ) -> Row:
        return Row(
            time=time.time_ns() // 1000,
            id=os.urandom(8).hex(),
            kind=kind,
            principal=self.text(principal),
            name=self.text(name),
            outcome=self.text(outcome),
            reason=self.text(reason),
            arguments=self._arguments(arguments),
            details=self._masker.json(details, _DETAILS_LENGTH) if details else "",
        )

    def _arguments(self, arguments: Any) -> str:
        if arguments is None or not self._argument_bytes:
            return ""
        return self._masker.json(arguments, self._argument_bytes)

    def _label(self, text: str) -> str:
        return self._familiar(text) if len(text) < 200 else self.text(text)

    def text(self, text: str) -> str:
        return self._masker.text(text, _TEXT_LENGTH).replace("\0", "\N{SYMBOL FOR NULL}")


def _string(fields: Fields, key: str) -> str:
    try:
        return field(fields, key, str, "")
    except (MCPError, ValueError):
        return ""


def _reason(exchange: Exchange) -> str:
    outcome = exchange.outcome
    if isinstance(outcome, MCPError):
        return outcome.message
    if isinstance(outcome, InputRequired):
        return ", ".join(sorted({question.method for question in outcome.questions.values()}))
    with suppress(MCPError, ValueError, RecursionError):
        blocks = field(outcome or {}, "content", list[dict[str, Any]], [])
        return next((str(block["text"]) for block in blocks if "text" in block), "")
    return ""
