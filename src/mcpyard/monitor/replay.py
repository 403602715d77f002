"""A saved trace, played again: against a live server to see what has changed, or as a server."""

import re
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from fnmatch import fnmatchcase
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Struct
from msgspec.structs import replace

from mcpyard.client.callbacks import form_fields, typed
from mcpyard.client.client import Client
from mcpyard.config.documents import decoded, read_bytes
from mcpyard.core.call import Call, InputRequired, Outcome, Question, Result, read_list, tool_error
from mcpyard.core.faults import Invalid, converted, parsed
from mcpyard.core.masking import MASK, Masker, environment_masker
from mcpyard.core.sealing import Sealer
from mcpyard.core.secrets import is_secret_name
from mcpyard.core.subscriptions import Broadcast, Interests
from mcpyard.era.inbound.service import Service
from mcpyard.era.transcripts import (
    TracedStep,
    bare_result,
    comparable_result,
    upgrade_recorded_answer,
)
from mcpyard.version import VERSION
from mcpyard.wire import errors, methods
from mcpyard.wire.errors import METHOD_NOT_FOUND, MCPError, ResourceNotFound
from mcpyard.wire.fields import Fields, encode, field, plain, present
from mcpyard.wire.headers import NAME_FIELDS
from mcpyard.wire.jsonrpc import ErrorObject
from mcpyard.wire.methods import ListKind
from mcpyard.wire.ranges import RANGE_KEY
from mcpyard.wire.types import ElicitRequest, ElicitResult, SamplingRequest, SamplingResult

FORMAT_VERSION = 1
_MAX_FILE_BYTES = 256 * 1024 * 1024
_STATE_SECONDS = 24 * 3600
_EXAMPLES = 3
_LONGEST_EXAMPLE = 300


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
        return _name_of(self.method, self.params)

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


def _name_of(method: str, params: dict[str, Any]) -> str:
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
    first = _json_in(line)
    if not isinstance(first, dict) or first.get("type") != TracedServer.__struct_config__.tag:
        raise MCPError(
            f"{path} does not begin as a trace does. `mcpyard trace --save` writes one, with one "
            "JSON object on each line."
        )
    if type(version := first.get("version")) is int and version != FORMAT_VERSION:
        raise MCPError(
            f"{path} has version {version} of the format, and this mcpyard reads "
            f"version {FORMAT_VERSION}. Upgrade mcpyard, or save the trace again."
        )


class Difference(Struct):
    """A side that lacks the field has no value."""

    path: str
    recorded: Any = UNSET
    live: Any = UNSET


class Comparer(Struct):
    ignored: Sequence[str] = ()  # Patterns, each for a path or for its end.
    ignored_texts: Sequence[re.Pattern[str]] = ()
    masked: bool = False

    def differences(self, path: str, recorded: Any, live: Any) -> Iterator[Difference]:
        if any(fnmatchcase(path, p) or fnmatchcase(path, f"*.{p}") for p in self.ignored):
            return
        if isinstance(recorded, dict) and isinstance(live, dict):
            for key in recorded | live:
                pair = recorded.get(key, UNSET), live.get(key, UNSET)
                yield from self.differences(f"{path}.{key}", *pair)
        elif isinstance(recorded, list) and isinstance(live, list):
            for index, pair in enumerate(zip_longest(recorded, live, fillvalue=UNSET)):
                yield from self.differences(f"{path}.{index}", *pair)
        elif isinstance(recorded, str) and isinstance(live, str):
            if self._same_text(recorded, live):
                return
            # Many tools give their JSON as text, whose fields should be as easy to ignore.
            if (one := _json_in(recorded)) is not None and (other := _json_in(live)) is not None:
                yield from self.differences(path, one, other)
            else:
                yield Difference(path, recorded, live)
        elif self.masked and recorded == MASK and live is not UNSET:
            return
        elif recorded != live or isinstance(recorded, bool) != isinstance(live, bool):
            yield Difference(path, recorded, live)

    def _same_text(self, recorded: str, live: str) -> bool:
        for pattern in self.ignored_texts:
            recorded, live = pattern.sub("", recorded), pattern.sub("", live)
        if not (self.masked and MASK in recorded):
            return recorded == live
        first, *middle, last = recorded.split(MASK)
        at = len(first)
        for part in middle:
            if (found := live.find(part, at)) < 0:
                return False
            at = found + len(part)
        return live.startswith(first) and live[at:].endswith(last)


def _json_in(text: str) -> Any:
    try:
        return msgspec.json.decode(text, type=dict | list)
    except (ValueError, RecursionError):
        return None


class Finding(Struct, omit_defaults=True):
    method: str
    name: str
    verdict: Literal["same", "different", "skipped"]
    differences: list[Difference] = []
    reason: str | None = None  # Why it was skipped.


class ReplayChecker:
    """Its client is to be made with `on_elicit` and `on_sample`, which give recorded answers."""

    def __init__(self, trace: Trace, comparer: Comparer, allowed: Sequence[str]) -> None:
        """`allowed` has patterns of the calls that may be repeated though they may have effects."""
        self._trace = trace
        self._comparer = comparer
        self._allowed = allowed
        self._read_only: set[str] = set()
        self._current: TracedCall | None = None
        self._asked: list[TracedStep] = []
        # What the live server says ends up in a CI log.
        self._masker = environment_masker()

    async def run(self, client: Client) -> AsyncIterator[Finding]:
        for kind in methods.LISTS.values():
            live = await _listed(client, kind)
            if kind is methods.TOOLS:
                self._read_only = {str(tool.get("name")) for tool in live if _is_read_only(tool)}
            recorded = self._trace.server.lists.get(kind.key, [])
            if recorded or live:
                revisions = self._trace.server.revision or client.protocol, client.protocol
                sides = [_by_name(kind, items, revisions) for items in (recorded, live)]
                yield self._compare(kind.method, kind.key, sides, masked=True)
        for call in self._trace.calls:
            if reason := self._reason_to_skip(call):
                yield Finding(call.method, call.name, "skipped", reason=reason)
            else:
                yield await self._repeat(client, call)

    def _reason_to_skip(self, call: TracedCall) -> str | None:
        sent = encode([call.params, [step.answer for step in call.steps]])
        if call.masked and MASK.encode() in sent:
            return f"it sends a secret. To run it, put a value in place of {MASK} in the trace"
        is_harmless = call.method in methods.WITHOUT_EFFECTS or (
            call.method == methods.CALL_TOOL and call.name in self._read_only
        )
        if is_harmless or any(fnmatchcase(call.name, pattern) for pattern in self._allowed):
            return None
        return f"it may have effects. To run it, add --allow {call.name}"

    async def _repeat(self, client: Client, call: TracedCall) -> Finding:
        self._current, self._asked = call, []
        live: Fields | MCPError
        try:
            live = bare_result(await client.request(call.method, call.params))
        except MCPError as error:
            live = error
        recorded = MCPError(call.error.message, call.error.code) if call.error else call.result
        sides = []
        for outcome, steps in ((recorded or {}, call.steps), (live, self._asked)):
            if isinstance(outcome, MCPError):
                side: Fields = {"error": {"code": outcome.code, "message": outcome.message}}
            else:
                side = comparable_result((call.revision, client.protocol), call.method, outcome)
            if questions := [_comparable(step) for step in steps if step.is_question]:
                side = side | {"questions": questions}
            sides.append(side)
        return self._compare(call.method, call.name, sides, masked=call.masked)

    def _compare(self, method: str, name: str, sides: list[Fields], *, masked: bool) -> Finding:
        found = replace(self._comparer, masked=masked).differences(name, *sides)
        differences = [replace(each, live=self._masked(each)) for each in found]
        return Finding(method, name, "different" if differences else "same", differences)

    def _masked(self, difference: Difference) -> Any:
        if difference.live is UNSET:
            return UNSET
        if isinstance(difference.recorded, str) and MASK in difference.recorded:
            return MASK  # It holds a secret that only the hub may be able to recognise.
        key = difference.path.rpartition(".")[2]
        is_secret = isinstance(difference.live, str) and is_secret_name(key)
        return MASK if is_secret else self._masker.value(difference.live)

    def on_elicit(self, request: ElicitRequest) -> ElicitResult:
        answer = self._recorded_answer(methods.ELICIT, plain(request))
        # The client would fill in defaults, and so send more than the recorded answer.
        for schema in form_fields(request).values():
            if isinstance(schema, dict):
                schema.pop("default", None)
        return ElicitResult("decline") if answer is None else typed(answer, ElicitResult)

    def on_sample(self, request: SamplingRequest) -> SamplingResult:
        if (answer := self._recorded_answer(methods.SAMPLE, plain(request))) is None:
            raise MCPError("The trace has no answer to this request.")
        return typed(answer, SamplingResult)

    def _recorded_answer(self, method: str, params: Fields) -> Fields | None:
        """Only for the same question, so that a yes is never given to something else."""
        call, position = self._current, len(self._asked)
        self._asked.append(asked := TracedStep(method, params))
        if call is None or position >= len(call.questions):
            return None
        step, comparer = call.questions[position], replace(self._comparer, masked=call.masked)
        path = f"{call.name}.questions.{position}"
        changed = any(comparer.differences(path, _comparable(step), _comparable(asked)))
        if step.answer is None or step.method != method or (changed and method == methods.ELICIT):
            return None
        return upgrade_recorded_answer(call.revision, Question(method, params), step.answer)


def _comparable(question: TracedStep) -> Fields:
    """What every revision says alike."""
    params = question.params
    if question.method == methods.SAMPLE:
        contents = [m.get("content") for m in field(params, "messages", list[Fields], [])]
        blocks = [b for c in contents for b in (c if isinstance(c, list) else [c])]
        return {"sample": [block.get("text") for block in blocks if isinstance(block, dict)]}
    fields = form_fields(typed({"message": "", **params}, ElicitRequest))
    return {"message": params.get("message"), "fields": sorted(fields)}


async def _listed(client: Client, kind: ListKind) -> list[Fields]:
    async def page(call: Call) -> Result:
        return await client.request(call.method, call.params)

    if kind is not methods.TOOLS and kind.capability not in client.capabilities:
        return []
    try:
        items = plain((await read_list(page, Call(kind.method, {}), "The server")).items)
    except MCPError as error:
        if error.code != METHOD_NOT_FOUND:
            raise
        return []
    return [item for item in items if isinstance(item, dict)]


def _by_name(kind: ListKind, items: list[Fields], revisions: tuple[str, str]) -> Fields:
    """The order of a list means nothing."""
    items = comparable_result(revisions, kind.method, {kind.key: items})[kind.key]
    return {str(item.get(kind.identifier)): item for item in items}


def _is_read_only(tool: Fields) -> bool:
    hints = tool.get("annotations")
    return isinstance(hints, dict) and hints.get("readOnlyHint") is True


class ReplayServer:
    """An ordinary handler, so it speaks every revision."""

    def __init__(self, trace: Trace, comparer: Comparer) -> None:
        self._trace = trace
        self._comparer = comparer
        self._by_name: dict[tuple[str, str], list[int]] = defaultdict(list)
        for number, call in enumerate(trace.calls):
            self._by_name[_index_key(call.method, call.name)].append(number)
        self._played: set[int] = set()
        self._broadcast = Broadcast()
        self._sealer = Sealer()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[Service]:
        yield Service(self, {"name": self._trace.server.server or "mcpyard", "version": VERSION})

    async def __call__(self, call: Call) -> Outcome:
        server = self._trace.server
        if call.method == methods.DISCOVER:
            capabilities: Fields = {"tools": {}} | server.capabilities
            capabilities.pop("extensions", None)  # A task in a trace is played as a plain call.
            return present(capabilities=capabilities, instructions=server.instructions)
        if kind := methods.LISTS.get(call.method):
            return {kind.key: server.lists.get(kind.key, [])}
        if call.method == methods.LISTEN:
            return await self._broadcast.serve(call, Interests.of(call.params))
        if call.state is not None:
            return self._resume(call)
        params = plain(call.params)
        if call.meta and RANGE_KEY in call.meta:
            params["_meta"] = {RANGE_KEY: call.meta[RANGE_KEY]}
        name = _name_of(call.method, params)
        empty: Fields = {"arguments": {}}
        named, calls = self._by_name.get(_index_key(call.method, name), []), self._trace.calls
        if matches := [n for n in named if self._same(n, empty | calls[n].params, empty | params)]:
            return self._play(call, matches, 0)
        return _unrecorded(call, name, [calls[number].params for number in named])

    def _same(self, number: int, recorded: Any, live: Any) -> bool:
        comparer = replace(self._comparer, masked=self._trace.calls[number].masked)
        return not any(comparer.differences("", recorded, live))

    def _play(self, call: Call, matches: list[int], answered: int) -> Outcome:
        """Calls that are alike are played in their order, and the last of them from then on."""
        number = next((n for n in matches if n not in self._played), matches[-1])
        recorded, position = self._trace.calls[number], 0
        for step in recorded.steps:
            if step.is_question:
                if position == answered:
                    state = self._sealer.seal(encode([matches, answered]), call, _STATE_SECONDS)
                    question = Question(step.method, step.params)
                    return InputRequired({_question_key(answered): question}, state)
                position += 1
            elif position == answered and _is_wanted(call, step):
                call.emit(step.method, step.params)
        self._played.add(number)
        if error := recorded.error:
            if call.method == methods.READ_RESOURCE and error.code == errors.INVALID_PARAMS:
                raise ResourceNotFound(recorded.name, error.message, error.data)
            raise MCPError(error.message, error.code, error.data)
        return recorded.result or {}

    def _resume(self, call: Call) -> Outcome:
        matches, answered = msgspec.json.decode(self._sealer.open(call))
        answer = (call.answers or {}).get(_question_key(answered))
        if answer is None:
            return self._play(call, matches, answered)
        given = None if isinstance(answer, MCPError) else plain(answer)
        asking = {
            number: questions[answered]
            for number in matches
            if len(questions := self._trace.calls[number].questions) > answered
        }
        alike = [n for n, step in asking.items() if self._same(n, step.answer, given)]
        # A model never says the same twice, so whatever it says will do.
        alike = alike or [
            number
            for number, step in asking.items()
            if step.method == methods.SAMPLE and (step.answer is None) == (given is None)
        ]
        if alike:
            return self._play(call, alike, answered + 1)
        known = [step.answer for step in asking.values()]
        return _refuse(call, f"The trace has no such answer to that question. {_examples(known)}")


def _index_key(method: str, name: str) -> tuple[str, str]:
    """A URI may hold a masked secret, so a read is compared with all the recorded ones."""
    return method, "" if method == methods.READ_RESOURCE else name


def _unrecorded(call: Call, name: str, known: list[Fields]) -> Result:
    """`known` has the parameters of the recorded calls of that name."""
    if call.method == methods.COMPLETE:
        return {"completion": {"values": []}}
    if call.method == methods.READ_RESOURCE:
        raise ResourceNotFound(name, f"The trace has no such read of {name}.")
    if known:
        examples = _examples([params.get("arguments", params) for params in known])
        return _refuse(call, f"The trace has no call of {name} with these arguments. {examples}")
    if call.method not in methods.MAY_ASK:
        raise errors.unknown_method(call.method)
    return _refuse(call, f"The trace has no call of {name[:_LONGEST_EXAMPLE]}.")


def _question_key(answered: int) -> str:
    return f"question-{answered + 1}"


def _is_wanted(call: Call, step: TracedStep) -> bool:
    return step.method != methods.LOG or call.wants_log(field(step.params, "level", str, "info"))


def _examples(values: list[Any]) -> str:
    texts = dict.fromkeys(Masker().json(value, _LONGEST_EXAMPLE) for value in values)
    return f"It has: {', '.join(list(texts)[:_EXAMPLES])}"


def _refuse(call: Call, reason: str) -> Result:
    if call.method != methods.CALL_TOOL:
        raise MCPError(reason, errors.INVALID_PARAMS)
    return tool_error(reason)
