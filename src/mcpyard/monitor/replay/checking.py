"""Running a trace against a live server, to see what has changed."""

from collections.abc import AsyncIterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal

from msgspec import UNSET, Struct
from msgspec.structs import replace

from mcpyard.client.answering import form_fields, typed
from mcpyard.client.client import Client
from mcpyard.core.call import Call, Question, Result
from mcpyard.core.masking import MASK
from mcpyard.core.paging import read_list
from mcpyard.core.secrets import is_secret_name
from mcpyard.core.wire_log import environment_masker
from mcpyard.era.transcripts import TracedStep, answer_today, as_both_have_it, bare_result
from mcpyard.monitor.replay.differences import Comparer, Difference
from mcpyard.monitor.replay.trace_file import Trace, TracedCall
from mcpyard.wire import methods
from mcpyard.wire.errors import METHOD_NOT_FOUND, MCPError
from mcpyard.wire.fields import Fields, encode, field, plain
from mcpyard.wire.methods import ListKind
from mcpyard.wire.types import ElicitRequest, ElicitResult, SamplingRequest, SamplingResult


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
                side = as_both_have_it((call.revision, client.protocol), call.method, outcome)
            if questions := [_gist(step) for step in steps if step.is_question]:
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
        changed = any(comparer.differences(path, _gist(step), _gist(asked)))
        if step.answer is None or step.method != method or (changed and method == methods.ELICIT):
            return None
        return answer_today(call.revision, Question(method, params), step.answer)


def _gist(question: TracedStep) -> Fields:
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
    items = as_both_have_it(revisions, kind.method, {kind.key: items})[kind.key]
    return {str(item.get(kind.identifier)): item for item in items}


def _is_read_only(tool: Fields) -> bool:
    hints = tool.get("annotations")
    return isinstance(hints, dict) and hints.get("readOnlyHint") is True
