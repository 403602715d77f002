"""`Call` and `Handler`. A call knows neither its session, its transport nor its revision."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol, get_args

from msgspec import Struct
from msgspec.structs import replace

from mcpyard.core.caller import Caller
from mcpyard.core.exchange import Exchange
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import Fields, plain, present
from mcpyard.wire.jsonrpc import encode_error, encode_request, encode_result
from mcpyard.wire.types import LogLevel

LOG_RANKS: dict[str, int] = {level: rank for rank, level in enumerate(get_args(LogLevel))}

Result = Fields
Emit = Callable[[str, Fields], None]
Answers = dict[str, Fields | MCPError]
"""By question key. A client with a session can answer with an error."""


def _discard(method: str, params: Fields) -> None:
    pass


class Target(Struct, frozen=True):
    """What a call through a hub is for."""

    server: str  # Its key in the configuration.
    name: str | None  # The server's own name for the tool or prompt, or its own URI.


class Call(Struct):
    """One request, or one round of a request that asks questions."""

    method: str
    params: Fields
    caller: Caller = Caller()
    meta: dict[str, Any] | None = None  # `_meta`, less the keys that the protocol itself uses.
    emit: Emit = _discard  # Sends the caller a notification. Never blocks and never raises.
    log_level: str | None = None
    answers: Answers | None = None
    state: str | None = None
    param_headers: dict[str, str] | None = None  # None where the transport mirrors nothing.
    timeout: float | None = None  # Seconds without progress after which a remote call is given up.
    exchange: Exchange | None = None  # Its record, which takes the messages sent on its behalf.
    target: Target | None = None  # Where a hub has resolved it to.
    examined: object = None  # What a hub found when it decoded the arguments.
    origin: object = None  # What a caller in this process attaches. No client can send it.

    def param(self, key: str, default: Any = None) -> Any:
        """One parameter, decoded."""
        return plain(self.params[key]) if key in self.params else default

    def with_params(self, **params: Any) -> "Call":
        """A copy with these parameters replaced."""
        return replace(self, params={**self.params, **params})

    def wants_log(self, level: str) -> bool:
        return self.log_level is not None and LOG_RANKS.get(level, 0) >= LOG_RANKS[self.log_level]


class Question(Struct):
    method: str
    params: Fields = {}


class Waiting(Protocol):
    """Lets a driver in the same process act on a parked call, which the wire cannot express."""

    @property
    def is_parked(self) -> bool:
        """False once it is resumed, given up or expired."""

    def abandon(self) -> None:
        """Give the call up."""

    async def moved_on(self) -> None:
        """Returns when the call no longer waits for the questions that it was parked with.

        Raises if that is because it has expired.
        """


class InputRequired(Struct):
    """The call cannot finish until the caller repeats it, with answers and with this state."""

    questions: dict[str, Question]
    state: str | None = None
    extra: Fields = {}  # Fields of the result that mean nothing to us.
    waiting: Waiting | None = None
    kept: Fields = {}  # What a hub's stages want back in the next round, sealed with the state.


Outcome = Result | InputRequired
Handler = Callable[[Call], Awaitable[Outcome]]
Middleware = Callable[[Handler], Handler]


async def result_of(handler: Handler, call: Call) -> Result:
    """Make a call of a kind that cannot ask questions."""
    outcome = await handler(call)
    if isinstance(outcome, InputRequired):
        raise MCPError(f"The server asked a question during {call.method}, where none is allowed.")
    return outcome


def as_request(request_id: str, call: Call) -> bytes:
    """For the record of a call that crosses no wire."""
    answers = {key: a for key, a in (call.answers or {}).items() if isinstance(a, dict)}
    extra = present(_meta=call.meta, inputResponses=answers or None, requestState=call.state)
    return encode_request(request_id, call.method, call.params | extra)


def as_response(request_id: str, outcome: Outcome | MCPError) -> bytes:
    if isinstance(outcome, MCPError):
        return encode_error(request_id, outcome)
    if isinstance(outcome, InputRequired):
        asked = present(inputRequests=outcome.questions, requestState=outcome.state)
        outcome = {"resultType": "input_required", **asked}
    return encode_result(request_id, outcome)


def tool_error(message: object) -> Result:
    """A tool's failure as a result, which is how a model gets to read it."""
    return {"content": [{"type": "text", "text": str(message)}], "isError": True}
