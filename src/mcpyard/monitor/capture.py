"""The latest transcripts, kept as they are until someone reads them."""

import asyncio
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

from mcpyard.core.call import InputRequired
from mcpyard.core.exchange import Exchange
from mcpyard.core.transcript import Tap, Transcript, client_label
from mcpyard.monitor.traffic import MAX_KEPT
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import present
from mcpyard.wire.jsonrpc import encode_error, encode_request, encode_result
from mcpyard.wire.methods import LISTEN

_MAX_LINGERING = 1000
_GATHER_SECONDS = 0.1
LONGEST_TARGET = 2048


class Follower:
    """Learns which transcripts began or changed. It holds numbers only, so it may fall behind."""

    def __init__(self) -> None:
        self.missed = 0
        self.woken = asyncio.Event()
        self._news: set[int] = set()

    def note(self, number: int) -> None:
        if len(self._news) >= 2 * MAX_KEPT:
            self.missed += len(self._news) - MAX_KEPT
            self._news = set(sorted(self._news)[-MAX_KEPT:])
        self._news.add(number)
        self.woken.set()

    def forget(self, number: int) -> None:
        self._news.discard(number)

    async def news(self) -> list[int]:
        await self.woken.wait()
        await asyncio.sleep(_GATHER_SECONDS)  # Most calls then are told once, and with others.
        self.woken.clear()
        news, self._news = self._news, set()
        return sorted(news)


class Capture(Tap):
    def __init__(self) -> None:
        super().__init__()
        self._budget = 0
        self._last_number = 0
        self._ring: OrderedDict[int, Transcript] = OrderedDict()
        self._lingering: dict[int, Transcript] = {}  # Old enough to go, but still running.
        self._followers: list[Follower] = []

    @property
    def is_on(self) -> bool:
        return self._budget > 0

    def resize(self, budget: int) -> None:
        """In bytes. None are kept with 0."""
        self._budget, self.room = budget, budget // 2
        self._trim()
        for follower in self._followers:
            follower.woken.set()

    def clear(self) -> None:
        for number, transcript in list(self._ring.items()):
            if transcript.seconds is not None:
                self._ring.pop(number).let_go()

    def numbers(self) -> list[int]:
        return sorted([*self._lingering, *self._ring])

    def find(self, number: int) -> Transcript | None:
        return self._ring.get(number) or self._lingering.get(number)

    @contextmanager
    def followed(self) -> Iterator[Follower]:
        follower = Follower()
        self._followers.append(follower)
        try:
            yield follower
        finally:
            self._followers.remove(follower)

    def began(self, transcript: Transcript) -> None:
        number = transcript.number = self._last_number = self._last_number + 1
        self._ring[number] = transcript
        for follower in self._followers:
            follower.note(number)
        if self.held > self._budget:
            self._trim()

    def changed(self, transcript: Transcript) -> None:
        if transcript.number in self._lingering:
            self._ring[transcript.number] = self._lingering.pop(transcript.number)
        for follower in self._followers:
            follower.note(transcript.number)
        if len(self._ring) > MAX_KEPT or self.held > self._budget:
            self._trim()

    def _trim(self) -> None:
        ring, lingering = self._ring, self._lingering
        while ring and (len(ring) > MAX_KEPT or self.held > self._budget):
            number, oldest = ring.popitem(last=False)
            if oldest.seconds is None:
                lingering[number] = oldest
            else:
                oldest.let_go()
        while lingering and (len(lingering) > _MAX_LINGERING or self.held > self._budget):
            lingering.pop(next(iter(lingering))).let_go()

    def exchange_began(self, exchange: Exchange) -> None:
        call = exchange.call
        if call.transcript is None:
            if call.method == LISTEN or not self._budget:
                return
            answers = {k: a for k, a in (call.answers or {}).items() if isinstance(a, dict)}
            extra = present(
                _meta=call.meta, inputResponses=answers or None, requestState=call.state
            )
            request = encode_request(exchange.id, call.method, call.params | extra)
            client = client_label(call.caller.info)
            call.transcript = self.begin(call.caller.identity, client, None, request)
            call.transcript.rebuilt = True
        call.transcript.exchange = exchange
        call.transcript.method = call.transcript.method or call.method[:LONGEST_TARGET]

    def exchange_ended(self, exchange: Exchange) -> None:
        transcript = exchange.call.transcript
        if transcript is None:
            return
        transcript.exchange = None
        transcript.exchange_id, transcript.verdict = exchange.id, exchange.verdict
        if exchange.server and not transcript.server:
            transcript.server = exchange.server
            transcript.target = exchange.target and exchange.target[:LONGEST_TARGET]
        transcript.server_seconds += max(exchange.answered_after - exchange.forwarded_after, 0)
        if exchange.notes:
            transcript.notes = tuple(dict.fromkeys(transcript.notes + exchange.notes))
        if transcript.rebuilt:
            exchange.call.transcript = None  # A next round is made from this call.
            _end_rebuilt(transcript, exchange)
        elif transcript.seconds is not None and transcript.tap:
            self.changed(transcript)


def _end_rebuilt(transcript: Transcript, exchange: Exchange) -> None:
    outcome = exchange.outcome
    if outcome is None:
        transcript.cancel()
    elif isinstance(outcome, MCPError):
        transcript.end(encode_error(exchange.id, outcome), failed=True)
    elif isinstance(outcome, InputRequired):
        asked = present(inputRequests=outcome.questions, requestState=outcome.state)
        transcript.end(encode_result(exchange.id, {"resultType": "input_required", **asked}))
    else:
        transcript.end(encode_result(exchange.id, outcome))
