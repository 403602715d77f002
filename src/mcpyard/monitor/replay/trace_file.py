"""The format of a saved trace: JSON Lines, with the server first and then one call a line."""

import re
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from mcpyard.config.documents import decoded, read_bytes
from mcpyard.core.faults import Invalid, converted, parsed
from mcpyard.era.transcripts import TracedStep
from mcpyard.wire.errors import MCPError
from mcpyard.wire.headers import NAME_FIELDS
from mcpyard.wire.jsonrpc import ErrorObject

FORMAT_VERSION = 1
_MAX_FILE_BYTES = 256 * 1024 * 1024


class _Line(Struct, tag_field="type", omit_defaults=True, forbid_unknown_fields=True):
    pass


class TracedServer(_Line, tag="mcpyard-trace"):
    """The first line: what was offered when the trace was saved."""

    version: int
    server: str | None = None  # Its key in the hub. None if the trace is of the hub itself.
    bundle: str | None = None
    revision: str | None = None
    capabilities: dict[str, Any] = {}
    instructions: str | None = None
    lists: dict[str, list[dict[str, Any]]] = {}  # By the key that holds each in a result.


class TracedCall(_Line, tag="call"):
    """One call, with all its rounds. It has either a result or an error."""

    method: str
    params: dict[str, Any] = {}
    steps: list[TracedStep] = []
    result: dict[str, Any] | None = None
    error: ErrorObject | None = None
    revision: str | None = None
    masked: bool = False  # Then each *** in it stands for a secret.

    def __post_init__(self) -> None:
        if (self.result is None) == (self.error is None):
            raise ValueError("a call has either a `result` or an `error`")

    @property
    def name(self) -> str:
        return name_of(self.method, self.params)

    @property
    def questions(self) -> list[TracedStep]:
        return [step for step in self.steps if step.is_question]


class Untraced(_Line, tag="note"):
    """Says what had to be left out."""

    text: str


TraceLine = TracedServer | TracedCall | Untraced


class Trace(Struct):
    server: TracedServer
    calls: list[TracedCall]


def name_of(method: str, params: dict[str, Any]) -> str:
    return str(params.get(NAME_FIELDS.get(method, ""), method))


def read_trace(path: Path) -> Trace:
    text = decoded(path, read_bytes(path, _MAX_FILE_BYTES))
    # Not `splitlines`, which also splits at characters that JSON allows inside a string.
    lines = [(n, line) for n, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()]
    _check_start(path, lines[0][1] if lines else "")
    entries: list[TraceLine] = []
    for number, line in lines:
        try:
            entries.append(converted(parsed(line), TraceLine))  # type: ignore[arg-type]
        except Invalid as fault:
            raise MCPError(f"{path}, line {number}: {fault.message}") from None
        if len(entries) > 1 and isinstance(entries[-1], TracedServer):
            raise MCPError(f"{path}, line {number}: a second trace begins. Give each its own file.")
    assert isinstance(entries[0], TracedServer)
    return Trace(entries[0], [entry for entry in entries if isinstance(entry, TracedCall)])


def _check_start(path: Path, line: str) -> None:
    try:
        first = msgspec.json.decode(line, type=dict[str, Any])
    except (ValueError, RecursionError):
        first = {}
    if first.get("type") != TracedServer.__struct_config__.tag:
        raise MCPError(
            f"{path} does not begin as a trace does. `mcpyard trace --save` writes one, with one "
            "JSON object on each line."
        )
    if type(version := first.get("version")) is int and version != FORMAT_VERSION:
        raise MCPError(
            f"{path} has version {version} of the format, and this mcpyard reads "
            f"version {FORMAT_VERSION}. Upgrade mcpyard, or save the trace again."
        )
