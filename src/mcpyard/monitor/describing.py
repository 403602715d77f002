"""Turning a transcript into what people read. All masking and parsing happens here, on demand."""

from typing import Any, Literal

from mcpyard.core.exchange import Verdict
from mcpyard.core.masking import Masker
from mcpyard.core.transcript import Frame, Transcript
from mcpyard.core.wire_log import masked_message
from mcpyard.era.transcripts import own_params
from mcpyard.hub.fitting.helpers import GET_PROMPT, READ_RESOURCE
from mcpyard.hub.searching import CALL
from mcpyard.monitor.capture import LONGEST_TARGET
from mcpyard.monitor.traffic import (
    FAULTS,
    TrafficDetail,
    TrafficMessage,
    TrafficSummary,
    milliseconds,
)
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import plain
from mcpyard.wire.headers import NAME_FIELDS
from mcpyard.wire.jsonrpc import Malformed, Message, decode

_LONGEST_WORDS = 300


class Describer:
    def __init__(self, masker: Masker) -> None:
        self.masker = masker

    def _words(self, text: Any) -> str | None:
        if not isinstance(text, str) or not text.strip():
            return None
        return self.masker.label(text.strip(), _LONGEST_WORDS)

    def summary(self, transcript: Transcript) -> TrafficSummary:
        first, running = message_in(transcript.frames[0]), transcript.exchange
        method, name = first and first.method, _name_in(first)
        if first is None and is_cut(transcript.frames[0]):
            method, name = transcript.method, transcript.target
        verdict = verdict_of(transcript)
        return TrafficSummary(
            id=transcript.number,
            began=round(transcript.began, 3),
            kind=_kind(first, transcript),
            verdict=verdict,
            principal=transcript.principal,
            method=self._words(method),
            name=self._words(name),
            server=transcript.server or (running.server if running else None),
            client=self._words(transcript.client),
            revision=self._words(transcript.revision),
            bundle=transcript.bundle,
            ms=None if transcript.seconds is None else milliseconds(transcript.seconds),
            error=self._words(_complaint(transcript)) if verdict in FAULTS else None,
            size=sum(frame[3] for frame in transcript.frames),
            exchange_id=running.id if running else transcript.exchange_id,
        )

    def target(self, transcript: Transcript) -> str | None:
        return self._words(target_of(transcript))

    def detail(self, transcript: Transcript) -> TrafficDetail:
        summary, running = self.summary(transcript), transcript.exchange
        first = message_in(transcript.frames[0])
        target = target_of(transcript)
        notes = *transcript.notes, *(running.notes if running else ())
        changes = [*_plain_changes(transcript, _name_in(first), target), *notes]
        is_request = first is not None and summary.kind == "request"
        return TrafficDetail(
            summary=summary,
            messages=[self._message(frame) for frame in transcript.frames],
            changes=[self.masker.text(change, 4 * _LONGEST_WORDS) for change in changes],
            params=self.masker.value(own_params(first)) if first and is_request else None,
            target=self._words(target),
            server_revision=transcript.server_revision,
            server_ms=milliseconds(transcript.server_seconds) or None,
            dropped=transcript.dropped,
            rebuilt=transcript.rebuilt,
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


def target_of(transcript: Transcript) -> str | None:
    return transcript.target or (transcript.exchange.target if transcript.exchange else None)


def verdict_of(transcript: Transcript) -> Verdict:
    """The last round's, unless the client was told something else in the end."""
    if transcript.is_running:
        return "running"
    if transcript.ending == "cancelled":
        return "cancelled"
    if transcript.ending == "failed" and transcript.verdict not in ("failed", "refused"):
        return "failed" if transcript.server else "refused"
    return transcript.verdict or "ok"


def _kind(
    first: Message | None, transcript: Transcript
) -> Literal["request", "notification", "response", "unreadable"]:
    if first is None:
        return "request" if transcript.method else "unreadable"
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


def _complaint(transcript: Transcript) -> Any:
    """What the client was told about a failure."""
    last = next((frame for frame in reversed(transcript.frames) if frame[1] == "toClient"), None)
    response = last and message_in(last)
    if not response:
        return None
    if response.error:
        return response.error.message
    content = _value((response.result or {}).get("content"))
    blocks = content if isinstance(content, list) else []
    return next((b["text"] for b in blocks if isinstance(b, dict) and "text" in b), None)


def _plain_changes(transcript: Transcript, name: Any, target: str | None) -> list[str]:
    """Those that show from the two legs alone."""
    changes = []
    if isinstance(name, str) and target and name[:LONGEST_TARGET] != target[:LONGEST_TARGET]:
        is_helper = name in (CALL, GET_PROMPT, READ_RESOURCE)
        changes.append(f"{name} {'led to' if is_helper else 'is called'} {target} at its server.")
    if transcript.revision and transcript.server_revision not in (None, transcript.revision):
        revisions = f"{transcript.revision} and the server's {transcript.server_revision}"
        changes.append(f"Translated between the client's revision {revisions}.")
    return changes
