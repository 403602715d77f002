"""One request that an administrator makes of the hub, told as it goes."""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from mcpyard.core.call import Call, Handler, Outcome, Question
from mcpyard.core.exchange import Exchange
from mcpyard.core.questions import refusal
from mcpyard.core.tasks import carry_through
from mcpyard.era.inbound.service import as_error
from mcpyard.era.questions import asking_for_urls
from mcpyard.wire.fields import Fields

_MAX_UNREAD = 1000

OpenQuestions = dict[str, tuple[str, asyncio.Future[Fields]]]
"""By id, each with the principal who may answer it."""


class Notified(Struct, tag="notification"):
    method: str
    params: dict[str, Any]


class Asked(Struct, tag="question"):
    """The request waits until this is answered."""

    id: str
    method: str
    params: dict[str, Any]


class Withdrawn(Struct, tag="settled"):
    """The question has been answered, or the server no longer waits for it."""

    id: str


class Succeeded(Struct, tag="result"):
    result: dict[str, Any]
    exchange: str | None


class Failed(Struct, tag="error"):
    code: int
    message: str
    data: Any
    exchange: str | None


Happening = Notified | Asked | Withdrawn | Succeeded | Failed


class Trial:
    def __init__(self, hub: Handler, call: Call, questions: OpenQuestions) -> None:
        self._hub = hub
        self._call = call
        self._questions = questions
        self._unread: deque[Happening] = deque()
        self._news = asyncio.Event()
        self._exchange: Exchange | None = None
        call.emit = self._notify

    async def happenings(self) -> AsyncGenerator[Happening, None]:
        """The last is the result or the error. To stop reading is to cancel the request."""
        work = asyncio.create_task(self._run())
        try:
            while await self._news.wait():
                self._news.clear()
                while self._unread:
                    happening = self._unread.popleft()
                    yield happening
                    if isinstance(happening, Succeeded | Failed):
                        return
        finally:
            work.cancel()

    async def _run(self) -> None:
        try:
            handler = partial(asking_for_urls, self._send)
            result = await carry_through(handler, self._call, self._ask)
        except Exception as failure:
            error = as_error(failure, self._call.method)
            self._tell(Failed(error.code, error.message, error.data, self._exchange_id))
        else:
            self._tell(Succeeded(result, self._exchange_id))

    @property
    def _exchange_id(self) -> str | None:
        return self._exchange.id if self._exchange else None

    async def _send(self, call: Call) -> Outcome:
        exchange = Exchange.of(call.caller.identity)
        if call.method == self._call.method:
            self._exchange = exchange
        return await self._hub(replace(call, exchange=exchange))

    def _tell(self, happening: Happening) -> None:
        self._unread.append(happening)
        self._news.set()

    def _notify(self, method: str, params: Fields) -> None:
        if len(self._unread) < _MAX_UNREAD:
            self._tell(Notified(method, params))

    async def _ask(self, question: Question) -> Fields:
        if reason := refusal(self._call.caller, question):
            raise reason
        question_id = secrets.token_urlsafe(12)
        answer: asyncio.Future[Fields] = asyncio.get_running_loop().create_future()
        self._questions[question_id] = self._call.caller.principal, answer
        self._tell(Asked(question_id, question.method, question.params))
        try:
            return await answer
        finally:
            del self._questions[question_id]
            self._tell(Withdrawn(question_id))
