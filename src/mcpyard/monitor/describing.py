"""Turning an exchange into what people read. All masking and parsing happens here, on demand."""

from typing import Any, Literal

from mcpyard.core.exchange import FAULTS, LONGEST_NAME, Exchange, Frame, Verdict
from mcpyard.core.masking import Masker
from mcpyard.core.wire_log import masked_message
from mcpyard.era.transcripts import own_params
from mcpyard.hub.compat.helpers import GET_PROMPT, READ_RESOURCE
from mcpyard.hub.middleware.search import CALL
from mcpyard.monitor.traffic import TrafficDetail, TrafficMessage, TrafficSummary, milliseconds
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import plain
from mcpyard.wire.headers import NAME_FIELDS
from mcpyard.wire.jsonrpc import Malformed, Message, decode

_LONGEST_WORDS = 300


class ExchangeFormatter:
    def __init__(self, masker: Masker) -> None:
        self.masker = masker

    def _words(self, text: Any) -> str | None:
        if not isinstance(text, str) or not text.strip():
            return None
        return self.masker.label(text.strip(), _LONGEST_WORDS)

    def summary(self, exchange: Exchange) -> TrafficSummary:
        first = message_in(exchange.frames[0])
        method, name = first and first.method, _name_in(first)
        if first is None and is_cut(exchange.frames[0]):
            method, name = exchange.method, exchange.target
        verdict = verdict_of(exchange)
        return TrafficSummary(
            id=exchange.number,
            began=round(exchange.began, 3),
            kind=_kind(first, exchange),
            verdict=verdict,
            principal=exchange.principal,
            method=self._words(method),
            name=self._words(name),
            server=exchange.server,
            client=self._words(exchange.client),
            revision=self._words(exchange.revision),
            bundle=exchange.bundle,
            ms=None if exchange.seconds is None else milliseconds(exchange.seconds),
            error=self._words(_complaint(exchange)) if verdict in FAULTS else None,
            size=sum(frame[3] for frame in exchange.frames),
            exchange_id=exchange.id or None,
        )

    def target(self, exchange: Exchange) -> str | None:
        return self._words(exchange.target)

    def detail(self, exchange: Exchange) -> TrafficDetail:
        summary = self.summary(exchange)
        first = message_in(exchange.frames[0])
        target = exchange.target
        notes = dict.fromkeys(exchange.notes)
        changes = [*_plain_changes(exchange, _name_in(first), target), *notes]
        is_request = first is not None and summary.kind == "request"
        return TrafficDetail(
            summary=summary,
            messages=[self._message(frame) for frame in exchange.frames],
            changes=[self.masker.text(change, 4 * _LONGEST_WORDS) for change in changes],
            params=self.masker.value(own_params(first)) if first and is_request else None,
            target=self._words(target),
            server_revision=exchange.server_revision,
            server_ms=milliseconds(exchange.server_seconds) or None,
            dropped=exchange.dropped,
            rebuilt=exchange.rebuilt,
        )

    def _message(self, frame: Frame) -> TrafficMessage:
        seconds, way, data, size = frame
        text, masked = masked_message(self.masker, data)
        if is_cut(frame):  # A secret that straddles the cut cannot be recognised.
            text, label = text[: len(text) // 2], "large"
        elif message := message_in(frame):
            label = self._words(message.method) or ("error" if message.error else "result")
        else:
            label = "unreadable"
        return TrafficMessage(milliseconds(seconds), way, label, text, size, masked, is_cut(frame))


def is_cut(frame: Frame) -> bool:
    return len(frame[2]) < frame[3]


def message_in(frame: Frame) -> Message | None:
    message = decode(frame[2])
    return None if isinstance(message, Malformed | list) else message


def verdict_of(exchange: Exchange) -> Verdict:
    """The last round's, unless the client was told something else in the end."""
    if exchange.is_running:
        return "running"
    if exchange.ending == "cancelled":
        return "cancelled"
    if exchange.ending == "failed" and exchange.verdict not in ("failed", "refused"):
        return "failed" if exchange.server else "refused"
    return exchange.verdict or "ok"


def _kind(
    first: Message | None, exchange: Exchange
) -> Literal["request", "notification", "response", "unreadable"]:
    if first is None:
        return "request" if exchange.method else "unreadable"
    if first.method is None:
        return "response"
    return "notification" if first.request_id is None else "request"


def _value(raw: Any) -> Any:
    try:
        return plain(raw)
    except MCPError:  # Such as a number that is out of range.
        return None


def _name_in(message: Message | None) -> Any:
    params = message and message.params
    if not message or not params:
        return None
    return _value(params.get(NAME_FIELDS.get(message.method or "", "uri")))


def _complaint(exchange: Exchange) -> Any:
    """What the client was told about a failure."""
    last = next((frame for frame in reversed(exchange.frames) if frame[1] == "toClient"), None)
    response = last and message_in(last)
    if not response:
        return None
    if response.error:
        return response.error.message
    content = _value((response.result or {}).get("content"))
    blocks = content if isinstance(content, list) else []
    return next((b["text"] for b in blocks if isinstance(b, dict) and "text" in b), None)


def _plain_changes(exchange: Exchange, name: Any, target: str | None) -> list[str]:
    """Those that show from the two legs alone."""
    changes = []
    if isinstance(name, str) and target and name[:LONGEST_NAME] != target[:LONGEST_NAME]:
        is_helper = name in (CALL, GET_PROMPT, READ_RESOURCE)
        changes.append(f"{name} {'led to' if is_helper else 'is called'} {target} at its server.")
    if exchange.revision and exchange.server_revision not in (None, exchange.revision):
        revisions = f"{exchange.revision} and the server's {exchange.server_revision}"
        changes.append(f"Translated between the client's revision {revisions}.")
    return changes
