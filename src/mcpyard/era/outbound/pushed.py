"""Requests that an old server pushes at us, and finding the call that each belongs to."""

import asyncio

from msgspec import Struct

from mcpyard.core.call import Question
from mcpyard.core.questions import refusal
from mcpyard.era.outbound.link import Link, OpenRequest
from mcpyard.era.questions import downgrade_answer
from mcpyard.era.revisions import Revision
from mcpyard.wire.errors import MCPError, unknown_method
from mcpyard.wire.fields import Fields
from mcpyard.wire.jsonrpc import RequestId, encode_error, encode_result
from mcpyard.wire.methods import ELICIT, LIST_ROOTS, SAMPLE

_REJECTED = -1  # The code that the specification's examples give to a refused sampling request.
_CONTESTED = (
    "several users have calls open or lately cancelled, "
    "and the server does not say whose question it is"
)


class _Open(Struct):
    answer: asyncio.Future[Fields]
    candidates: list[OpenRequest]  # The calls that were open when it came. One of them asks it.


class PushedQuestions:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._open: dict[RequestId, _Open] = {}
        link.on_settled = self._review

    def put(
        self,
        question_id: RequestId,
        question: Question,
        calls: list[OpenRequest],
        to: Revision,
        data: bytes,
        *,
        contested: bool = False,
    ) -> None:
        """Put the question to one of these calls, and send the server whatever comes of it.

        One that is `contested` may be any of several users', so it is put to none.
        """
        if question.method not in (ELICIT, SAMPLE, LIST_ROOTS):
            raise unknown_method(question.method)
        request = _CONTESTED if contested else _choose(question, calls)
        if isinstance(request, str):
            self._link.warn(f"{self._link.name}: {question.method} was declined, as {request}.")
            asker = calls[0] if len(calls) == 1 and not contested else None
            if asker:
                asker.transcribe("fromServer", data)
            self._link.send(_declined(question_id, question, request), asker)
            return
        request.transcribe("fromServer", data)

        def reply(answer: asyncio.Future[Fields]) -> None:
            if self._open.pop(question_id, None) is None or self._link.ended.done():
                return
            remaining = [call for call in calls if call.outcome is None]
            for call in remaining:
                call.renew()
            try:
                if not answer.cancelled():
                    fitted = downgrade_answer(to, question, answer.result())
                    self._link.send(encode_result(question_id, fitted), request)
                elif remaining:  # Our guess has ended, so it was another's.
                    self.put(question_id, question, remaining, to, data)
                else:
                    raise MCPError("The call that this request belongs to has ended.", _REJECTED)
            except MCPError as error:
                self._link.send(encode_error(question_id, error), request)

        answer = request.ask(question, guest=len(calls) > 1)
        self._open[question_id] = _Open(answer, calls)
        answer.add_done_callback(reply)

    def withdraw(self, question_id: RequestId) -> None:
        if question := self._open.pop(question_id, None):
            question.answer.cancel()

    def _review(self) -> None:
        for question in self._open.values():
            if all(call.outcome is not None for call in question.candidates):
                question.answer.cancel()


def _choose(question: Question, calls: list[OpenRequest]) -> OpenRequest | str:
    """The oldest call that can answer, or the reason why there is none."""
    if not calls:
        return "it came while no call was open"
    # A call that already waits for an answer is unlikely to ask again, and its caller may be gone.
    free = [request for request in calls if not request.open]
    waiting = [request for request in calls if request.open and (request.attended or not free)]
    for request in free + waiting:
        if refusal(request.call.caller, question) is None:
            return request
    return "the client that made the call does not support it"


def _declined(question_id: RequestId, question: Question, reason: str) -> bytes:
    if question.method == ELICIT:
        return encode_result(question_id, {"action": "decline"})
    if question.method == LIST_ROOTS:
        return encode_result(question_id, {"roots": []})
    return encode_error(question_id, MCPError(f"Sampling was declined, as {reason}.", _REJECTED))
