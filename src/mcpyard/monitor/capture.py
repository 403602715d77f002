"""The latest transcripts, kept as they are until someone reads them."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

import msgspec

from mcpyard.core.call import InputRequired
from mcpyard.core.exchange import Exchange
from mcpyard.core.transcript import Tap, Transcript, client_label
from mcpyard.monitor.traffic import FAULTS, MAX_KEPT
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import present
from mcpyard.wire.jsonrpc import encode_error, encode_request, encode_result
from mcpyard.wire.methods import LISTEN

_MAX_LINGERING = 1000
_UNWATCHED_PER_SECOND = 100
GATHER_SECONDS = 0.1
_PACKED_BYTES = 16 * 1024
LONGEST_TARGET = 2048

_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder().decode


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
        await asyncio.sleep(GATHER_SECONDS)  # Most calls then are told once, and with others.
        self.woken.clear()
        news, self._news = self._news, set()
        return sorted(news)


class Capture(Tap):
    """A ring, in which a transcript's number gives its slot.

    A small one that has ended is packed into one string of bytes. Its twenty objects would take
    twice the memory, and scatter the heap so that every call met more cache misses.

    A flood that nobody watches would only overwrite itself. So after a ringful, the capture rests
    for most of each second, and takes only what goes wrong meanwhile.
    """

    def __init__(self) -> None:
        super().__init__()
        self._budget = 0
        self._slots: list[Transcript | bytes | None] = [None] * MAX_KEPT
        self._first, self._last = 1, 0  # The numbers that are in the ring.
        self._lingering: dict[int, Transcript] = {}  # Still running when the ring let them go.
        self._followers: list[Follower] = []
        self._allowance, self._allowed_at = MAX_KEPT, monotonic()
        self._skipped = self._skipped_after = 0  # How many, and after which number the latest.

    @property
    def skipped(self) -> int:
        """How many calls came while it rested, unless the ring has since moved on."""
        return self._skipped if self._skipped_after >= self._first else 0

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
        while self._first <= self._last:
            self._evict()
        for number, transcript in list(self._lingering.items()):
            if not transcript.is_running:
                self._lingering.pop(number).let_go()

    def numbers(self) -> list[int]:
        return [*sorted(self._lingering), *range(self._first, self._last + 1)]

    def find(self, number: int) -> Transcript | None:
        if not self._first <= number <= self._last:
            return self._lingering.get(number)
        kept = self._slots[number % MAX_KEPT]
        return Transcript(*_unpack(kept)) if isinstance(kept, bytes) else kept

    def running(self, number: int) -> Transcript | None:
        """Of those in the ring. Unlike `find`, it unpacks nothing."""
        kept = self._slots[number % MAX_KEPT]
        if isinstance(kept, Transcript) and kept.number == number and kept.is_running:
            return kept
        return None

    @contextmanager
    def followed(self) -> Iterator[Follower]:
        follower = Follower()
        self._followers.append(follower)
        self.is_resting = False
        try:
            yield follower
        finally:
            self._followers.remove(follower)

    def began(self, transcript: Transcript) -> None:
        number = transcript.number = self._last + 1
        if number - self._first >= MAX_KEPT:
            self._evict()
        self._slots[number % MAX_KEPT], self._last = transcript, number
        for follower in self._followers:
            follower.note(number)
        if self.held > self._budget:
            self._trim()
        if not (self._followers or self.echo or self.is_resting):
            self._allowance -= 1
            if self._allowance <= 0:
                self._renew_allowance()

    def _renew_allowance(self) -> None:
        earned = int((monotonic() - self._allowed_at) * _UNWATCHED_PER_SECOND)
        self.is_resting = earned < _UNWATCHED_PER_SECOND
        if self.is_resting:
            self._skipped, self._skipped_after = self.skipped, self._last
            asyncio.get_running_loop().call_later(1, self._wake)
        else:
            self._allowance, self._allowed_at = min(earned, MAX_KEPT), monotonic()

    def _wake(self) -> None:
        if self.is_resting:
            self._renew_allowance()

    def changed(self, transcript: Transcript) -> None:
        number, size = transcript.number, transcript.size
        # One whose round goes on, or is parked at a server, may still be added to.
        is_final = transcript.exchange is None and transcript.verdict != "asked"
        if is_final and size < _PACKED_BYTES and number >= self._first:
            transcript.tap = None
            try:
                packed = self._slots[number % MAX_KEPT] = _pack(transcript)
                self.held += len(packed) - size
            except UnicodeEncodeError:  # A note may quote a path that is no text.
                transcript.tap = self
        for follower in self._followers:
            follower.note(number)
        if self.held > self._budget:
            self._trim()

    def _evict(self) -> None:
        slot = self._first % MAX_KEPT
        oldest, self._slots[slot] = self._slots[slot], None
        self._first += 1
        if isinstance(oldest, bytes):
            self.held -= len(oldest)
        elif oldest and oldest.is_running:
            self._lingering[oldest.number] = oldest
            if len(self._lingering) > _MAX_LINGERING:
                self._evict_lingering()
        elif oldest:
            oldest.let_go()

    def _evict_lingering(self) -> None:
        ended = (number for number, kept in self._lingering.items() if not kept.is_running)
        self._lingering.pop(next(ended, None) or next(iter(self._lingering))).let_go()

    def _trim(self) -> None:
        """Those that linger may take a quarter of the budget from newer ones, and no more."""
        lingering, share = self._lingering, self._budget // 4
        while lingering and sum(transcript.size for transcript in lingering.values()) > share:
            self._evict_lingering()
        # A little more than is needed goes, so that this is not done for every call.
        while self.held > self._budget - share // 16 and self._first <= self._last:
            self._evict()
        while self.held > self._budget and lingering:
            self._evict_lingering()

    def exchange_began(self, exchange: Exchange) -> None:
        call = exchange.call
        transcript = call.transcript or (None if self.is_resting else self._rebuild(exchange))
        if transcript:
            transcript.exchange = exchange
            if transcript.method is None:
                transcript.method = call.method[:LONGEST_TARGET]

    def _rebuild(self, exchange: Exchange) -> Transcript | None:
        call = exchange.call
        if call.method == LISTEN or not self._budget:
            return None
        answers = {k: a for k, a in (call.answers or {}).items() if isinstance(a, dict)}
        extra = present(_meta=call.meta, inputResponses=answers or None, requestState=call.state)
        request = encode_request(exchange.id, call.method, call.params | extra)
        client = client_label(call.caller.info)
        transcript = call.transcript = self.begin(call.caller.identity, client, None, request)
        transcript.began, transcript.tick = exchange.began, exchange.tick
        transcript.method, transcript.rebuilt = call.method[:LONGEST_TARGET], True
        return transcript

    def exchange_ended(self, exchange: Exchange) -> None:
        transcript = exchange.call.transcript
        if transcript is None and exchange.verdict in FAULTS:
            transcript = self._rebuild(exchange)
        if transcript is None:
            self._skipped += exchange.call.method != LISTEN
            return
        transcript.exchange = None
        transcript.exchange_id, transcript.verdict = exchange.id, exchange.verdict
        if exchange.server and not transcript.server:
            transcript.server = exchange.server
            transcript.target = exchange.target and exchange.target[:LONGEST_TARGET]
        transcript.server_seconds += exchange.answered_after - exchange.forwarded_after
        if exchange.notes:
            transcript.notes = tuple(dict.fromkeys([*transcript.notes, *exchange.notes]))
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
