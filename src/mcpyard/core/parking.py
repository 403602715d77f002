"""Calls that stay alive while their caller is away fetching answers.

A `LiveCall` is work in progress: a tool's coroutine, or a request open at a server. When it asks a
question, `Parking` keeps it under a handle and returns `InputRequired`; the caller's retry picks it
up where it stood. So the work runs once, however many rounds it takes.
"""

import asyncio
import os
from collections import Counter, deque
from collections.abc import Callable

from mcpyard.core.call import Answers, Call, InputRequired, Outcome, Question, Result
from mcpyard.core.sealing import binding_of, invalid_state
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import Fields

MAX_PARKED = 256
MAX_OPEN_QUESTIONS = 64
QUESTION_TIMEOUT = 600.0
_BACKLOG = 64


class LiveCall:
    __slots__ = (
        "_ambiguous",
        "_asked",
        "_backlog",
        "_stop",
        "_waiter",
        "attended",
        "call",
        "open",
        "outcome",
    )

    def __init__(self, call: Call, stop: Callable[[], object]) -> None:
        self.call = call  # The latest round.
        self.attended = True  # Whether that round is still waiting for its response.
        self.open: dict[str, tuple[Question, asyncio.Future[Fields]]] = {}
        self.outcome: Result | MCPError | None = None
        self._stop = stop
        self._asked = 0
        self._ambiguous: tuple[str, ...] = ()
        self._waiter: asyncio.Future[None] | None = None
        self._backlog: deque[tuple[str, Fields]] | None = None

    @property
    def questions(self) -> dict[str, Question]:
        return {key: question for key, (question, _) in self.open.items()}

    def emit(self, method: str, params: Fields) -> None:
        if self.attended:
            self.call.emit(method, params)
            return
        if self._backlog is None:
            self._backlog = deque(maxlen=_BACKLOG)
        self._backlog.append((method, params))

    def ask(
        self, question: Question, key: str | None = None, *, ambiguous: bool = False
    ) -> asyncio.Future[Fields]:
        """The future answer. Cancelling it withdraws the question.

        An `ambiguous` one may really be another call's, so once shown it outlasts this call.
        """
        if self.outcome is not None:
            raise MCPError("The call has ended, so its caller cannot be asked any more.")
        if len(self.open) >= MAX_OPEN_QUESTIONS:
            raise MCPError(f"A call may have at most {MAX_OPEN_QUESTIONS} questions open at once.")
        self._asked += 1
        name = key or f"question-{self._asked}"
        answer: asyncio.Future[Fields] = asyncio.get_running_loop().create_future()
        answer.add_done_callback(lambda _: self._withdraw(name))
        self.open[name] = question, answer
        if ambiguous:
            self._ambiguous = (*filter(self.open.__contains__, self._ambiguous), name)
        if self.attended:
            self._wake()
        return answer

    def _withdraw(self, key: str) -> None:
        if key in self.open and self.open[key][1].done():
            del self.open[key]
            self._wake()

    def answer(self, answers: Answers) -> None:
        for key in answers.keys() & self.open.keys():
            _, future = self.open.pop(key)
            answer = answers[key]
            if future.done():
                continue
            if isinstance(answer, MCPError):
                future.set_exception(answer)
            else:
                future.set_result(answer)

    def settle(self, outcome: Result | MCPError) -> None:
        if self.outcome is None:
            self.outcome = outcome
            if self.open:
                self._cancel_questions(spare=() if self.attended else self._ambiguous)
            self._wake()

    def abandon(self, reason: MCPError | None = None) -> None:
        if self.outcome is None:
            self.settle(reason or MCPError("The call was cancelled."))
            self._stop()
        self._cancel_questions()

    def _cancel_questions(self, spare: tuple[str, ...] = ()) -> None:
        for key, (_, answer) in self.open.items():
            if key not in spare:
                answer.cancel()

    def attend(self, call: Call) -> None:
        """Begin another round."""
        self.call, self.attended = call, True
        while self._backlog:
            call.emit(*self._backlog.popleft())
        self.answer(call.answers or {})
        if self.outcome is not None:
            self._cancel_questions()

    def next_change(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self) -> Result | None:
        """The result, or None as soon as there are questions. Cancelling this stops the work."""
        try:
            while self.outcome is None:
                if self.open:
                    return None
                await self.next_change()
        except asyncio.CancelledError:
            self.abandon()
            raise
        if isinstance(self.outcome, MCPError):
            raise self.outcome
        return self.outcome


class _Parked:
    def __init__(
        self, live: LiveCall, binding: bytes, table: dict[str, "_Parked"], seconds: float
    ) -> None:
        self.live = live
        self.binding = binding
        self.handle = os.urandom(24).hex()
        self._shown = frozenset(live.open)
        self._table = table
        self._expiry = asyncio.get_running_loop().call_later(seconds, self._expire, seconds)
        self._expired: MCPError | None = None
        table[self.handle] = self

    @property
    def is_parked(self) -> bool:
        return self.handle in self._table

    def release(self) -> None:
        self._table.pop(self.handle, None)
        self._expiry.cancel()

    def abandon(self) -> None:
        self.release()
        self.live.abandon()

    def _expire(self, seconds: float) -> None:
        self.cancel(f"No answer came within {seconds:g} s, so the call was cancelled.")

    def cancel(self, reason: str) -> None:
        self._expired = MCPError(reason)
        self.abandon()

    async def moved_on(self) -> None:
        while not self._shown.isdisjoint(self.live.open):
            await self.live.next_change()
        if self._expired:
            raise self._expired


class Parking:
    """Handles are random, single-use, and good only for the principal and request that got them."""

    def __init__(self, timeout: float = QUESTION_TIMEOUT) -> None:
        self.timeout = timeout
        self._parked: dict[str, _Parked] = {}

    def __contains__(self, handle: str | None) -> bool:
        return handle in self._parked

    async def attend(self, live: LiveCall) -> Outcome:
        result = await live.wait()
        return self._park(live) if result is None else result

    async def resume(self, call: Call) -> Outcome:
        parked = self._parked.get(call.state or "")
        if parked is None or parked.binding != binding_of(call):
            raise invalid_state()
        parked.release()
        parked.live.attend(call)
        return await self.attend(parked.live)

    def _park(self, live: LiveCall) -> InputRequired:
        live.attended = False
        try:
            binding = binding_of(live.call)
            if len(self._parked) >= MAX_PARKED and not self._make_room(live.call.caller.principal):
                raise MCPError(
                    f"{MAX_PARKED} calls are already waiting for answers, which is the limit. "
                    "Answer some of them, or try again when they have expired."
                )
        except MCPError:
            live.abandon()
            raise
        parked = _Parked(live, binding, self._parked, self.timeout)
        return InputRequired(live.questions, parked.handle, waiting=parked)

    def _make_room(self, principal: str) -> bool:
        """Whoever has most calls parked gives up the oldest, so that no user keeps others out."""
        owners = {parked: parked.live.call.caller.principal for parked in self._parked.values()}
        counts = Counter(owners.values())
        [(greediest, most)] = counts.most_common(1)
        if most <= counts[principal] + 1:
            return False
        oldest = next(parked for parked, owner in owners.items() if owner == greediest)
        oldest.cancel("Too many of your calls were waiting for answers, so this one was cancelled.")
        return True

    def close(self) -> None:
        for parked in list(self._parked.values()):
            parked.abandon()
