"""Reading raw messages of any revision for what they mean."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from mcpyard.core.call import Question
from mcpyard.era import vocabulary as words
from mcpyard.era.downgrade import downgrade_result
from mcpyard.era.questions import upgrade_answer
from mcpyard.era.revisions import NEWEST, REVISIONS
from mcpyard.wire import methods
from mcpyard.wire.errors import INVALID_PARAMS, MCPError
from mcpyard.wire.fields import Fields, RawFields, field, plain
from mcpyard.wire.jsonrpc import ErrorObject, Message, RequestId

_PROTOCOL_META = frozenset(
    {
        words.PROTOCOL_VERSION,
        words.CLIENT_CAPABILITIES,
        words.CLIENT_INFO,
        words.LOG_LEVEL,
        words.PROGRESS_TOKEN,
    }
)
_PROTOCOL_PARAMS = words.CONTINUATIONS | {"_meta"}
_OF_ONE_LEG = frozenset({"_meta", "elicitationId", words.PROGRESS_TOKEN})
_FOLLOW_UPS = methods.TASK_METHODS | {words.TASK_RESULT}
_NOT_CALLS = (
    _FOLLOW_UPS | words.SESSION_ONLY_METHODS | {methods.DISCOVER, methods.LISTEN, *methods.LISTS}
)


def own_params(request: Message) -> Fields:
    """What the caller chose to send, without what the protocol added to it."""
    sent: Fields = request.params or {}
    params = {key: value for key, value in sent.items() if key not in _PROTOCOL_PARAMS}
    with suppress(MCPError):
        meta = field(sent, "_meta", RawFields, {})
        if own := {key: value for key, value in meta.items() if key not in _PROTOCOL_META}:
            params["_meta"] = own
    return params


class TracedStep(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A notification or a question that came during a call."""

    method: str
    params: dict[str, Any] = {}
    answer: dict[str, Any] | None = None

    @property
    def is_question(self) -> bool:
        return not self.method.startswith("notifications/")


class ParsedExchange:
    """One call, as one leg's messages tell it: the same whichever way questions and tasks went."""

    def __init__(self) -> None:
        self.method: str | None = None
        self.params: Fields = {}
        self.steps: list[TracedStep] = []
        self.result: Fields | None = None
        self.error: ErrorObject | None = None
        self._awaited: dict[RequestId | None, str] = {}  # The methods of the requests sent.
        self._questions: dict[object, TracedStep] = {}  # By key, or by ("id", its id).

    def from_caller(self, message: Message) -> None:
        """Raises MCPError, like `from_callee`, if the message does not follow the protocol."""
        if message.method is None:
            self._answer(("id", message.request_id), message.result)
        elif message.request_id is not None:
            params: Fields = message.params or {}
            if is_replayable(message.method) and not is_later_round(message):
                self.method, self.params = message.method, plain(own_params(message))
                self.steps, self.result, self.error = [], None, None
            self._awaited[message.request_id] = message.method
            for key, answer in field(params, "inputResponses", RawFields, {}).items():
                self._answer(key, answer)

    def from_callee(self, message: Message) -> None:
        if message.method in (methods.PROGRESS, methods.LOG):
            self._step(message.method, message.params)
        elif message.method is not None:
            if message.request_id is not None:
                self._question(("id", message.request_id), message.method, message.params)
        elif method := self._awaited.pop(message.request_id, None):
            if message.error:
                self._fail(message.error)
            elif method in (self.method, methods.GET_TASK, words.TASK_RESULT):
                self._read_result(method, plain(message.result))

    def _read_result(self, method: str, result: Fields) -> None:
        for key, question in field(result, "inputRequests", dict[str, Question], {}).items():
            if method != methods.GET_TASK or key not in self._questions:
                self._question(key, question.method, question.params)
        if method == methods.GET_TASK:
            if error := field(result, "error", ErrorObject):
                self._fail(error)
            elif (final := field(result, "result", dict)) is not None:
                self.result = bare_result(final)
        elif result.get("resultType", "complete") == "complete" and "task" not in result:
            self.result = bare_result(result)

    def _fail(self, error: ErrorObject) -> None:
        is_retired = error.code == words.OLD_RESOURCE_NOT_FOUND
        self.error = replace(error, code=INVALID_PARAMS) if is_retired else error

    def _step(self, method: str, params: Fields | None) -> TracedStep:
        own = {key: value for key, value in (params or {}).items() if key not in _OF_ONE_LEG}
        self.steps.append(TracedStep(method, plain(own)))
        return self.steps[-1]

    def _question(self, key: object, method: str, params: Fields | None) -> None:
        if method in (methods.ELICIT, methods.SAMPLE):  # Roots are the client's, not the call's.
            self._questions[key] = self._step(method, params)

    def _answer(self, key: object, answer: Any) -> None:
        if key in self._questions and isinstance(value := plain(answer), dict):
            self._questions[key].answer = value


def is_later_round(request: Message) -> bool:
    return bool({"requestState", "inputResponses"} & (request.params or {}).keys())


def is_replayable(method: str) -> bool:
    """The others set up a connection, or follow a task, or are lists, which are kept whole."""
    return method not in _NOT_CALLS


def bare_result(result: Fields) -> Fields:
    """A decoded result, without what its revision or its way of travel added."""
    bare = {k: v for k, v in result.items() if k not in (*words.STATELESS_ONLY_FIELDS, "_meta")}
    meta = field(result, "_meta", dict, {})
    own = {k: v for k, v in meta.items() if k not in (methods.SERVER_INFO, words.RELATED_TASK)}
    return bare | {"_meta": own} if own else bare


def as_both_have_it(revisions: Iterable[str | None], method: str, result: Fields) -> Fields:
    """Two results that came in different revisions are comparable only in what the older has."""
    named = {REVISIONS[name] for name in revisions if name and name in REVISIONS}
    for revision in sorted(named, key=lambda r: r.name, reverse=True) if len(named) > 1 else ():
        if not revision.stateless:
            result = plain(downgrade_result(revision, method, result))
    return result


def answer_today(revision: str | None, question: Question, answer: Fields) -> Fields:
    """An answer that was given in that revision."""
    return upgrade_answer(REVISIONS.get(revision or "", NEWEST), question, answer)
