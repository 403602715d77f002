"""Reading the capture, once or as it grows, without holding up the calls that fill it."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from time import perf_counter

from msgspec.structs import replace

from mcpyard.core.exchange import Exchange
from mcpyard.core.faults import Conflict, NotFound
from mcpyard.core.masking import Masker
from mcpyard.monitor.capture import GATHER_SECONDS, Capture, Follower
from mcpyard.monitor.describing import ExchangeFormatter
from mcpyard.monitor.traffic import (
    NOT_CAPTURING,
    TrafficDetail,
    TrafficFilter,
    TrafficPage,
    TrafficSummary,
)

_AT_ONCE = 100  # Summaries that are made before other work gets a turn.
_SMALL_BYTES = 32 * 1024

Found = list[tuple[Exchange, TrafficSummary]]


class CaptureReader:
    def __init__(self, capture: Capture, masker: Masker) -> None:
        self._capture = capture
        self._describer = ExchangeFormatter(masker)

    def require_capture(self) -> None:
        if not self._capture.is_on:
            raise Conflict(NOT_CAPTURING)

    async def page(self, wanted: TrafficFilter) -> TrafficPage:
        found, _ = await self._find(self._capture.numbers(), wanted, wanted.limit)
        return TrafficPage(
            [summary for _, summary in found], self._capture.is_on, self._capture.skipped
        )

    async def pages(self, wanted: TrafficFilter) -> AsyncIterator[TrafficPage]:
        was_on = None
        async with aclosing(self._follow(wanted)) as batches:
            async for found, missed in batches:
                if found or missed or was_on != self._capture.is_on:
                    was_on = self._capture.is_on
                    yield TrafficPage([summary for _, summary in found], was_on, missed)

    async def ended(
        self, wanted: TrafficFilter, *, follow: bool
    ) -> AsyncGenerator[Exchange | int, None]:
        """Each exchange once it is whole. A number says that so many were missed."""
        self.require_capture()
        async with aclosing(self._follow(wanted)) as batches:
            async for found, missed in batches:
                if missed:
                    yield missed
                for exchange, summary in found:
                    if summary.verdict != "running":
                        yield exchange
                if not follow:
                    return

    async def details(self, wanted: TrafficFilter, *, follow: bool) -> AsyncIterator[TrafficDetail]:
        missed = 0
        async with aclosing(self.ended(wanted, follow=follow)) as exchanges:
            async for exchange in exchanges:
                if isinstance(exchange, int):
                    missed += exchange
                else:
                    yield replace(await self._detail(exchange), missed=missed)
                    missed = 0

    async def detail(self, number: str) -> TrafficDetail:
        is_number = number.isdecimal() and len(number) < 20
        if exchange := self._capture.find(int(number) if is_number else 0):
            return await self._detail(exchange)
        raise NotFound("There is no such exchange. Only the latest are kept.")

    async def _detail(self, exchange: Exchange) -> TrafficDetail:
        if exchange.size <= _SMALL_BYTES:
            await asyncio.sleep(0)
            return self._describer.detail(exchange)
        still = replace(exchange, frames=list(exchange.frames))
        return await asyncio.to_thread(self._describer.detail, still)

    async def _follow(self, wanted: TrafficFilter) -> AsyncGenerator[tuple[Found, int], None]:
        with self._capture.followed() as follower:
            found, _ = await self._find(self._capture.numbers(), wanted, wanted.limit, follower)
            yield found, self._capture.skipped if wanted.limit else 0
            while True:
                news = self._ripe(await follower.news(), follower)
                found, gone = await self._find(news, wanted, len(news), follower)
                missed, follower.missed = follower.missed + gone, 0
                yield found, missed

    def _ripe(self, news: list[int], follower: Follower) -> list[int]:
        """One that has only just begun waits for the next batch, by when most have ended."""
        ripe, just_now = [], perf_counter() - GATHER_SECONDS
        for number in news:
            running = self._capture.running(number)
            if running and running.tick > just_now:
                follower.note(number)
            else:
                ripe.append(number)
        return ripe

    async def _find(
        self,
        numbers: list[int],
        wanted: TrafficFilter,
        limit: int,
        follower: Follower | None = None,
    ) -> tuple[Found, int]:
        """The latest that match, oldest first, and how many are no longer kept."""
        describer, gone = self._describer, 0
        found: Found = []
        for count, number in enumerate(reversed(numbers), 1):
            if len(found) >= limit:
                break
            if follower:
                follower.forget(number)  # It is read as it is now, which makes that old news.
            if exchange := self._capture.find(number):
                summary = describer.summary(exchange)
                if wanted.admits(summary, wanted.name and describer.target(exchange)):
                    found.append((exchange, summary))
            else:
                gone += 1
            if count % _AT_ONCE == 0:
                await asyncio.sleep(0)
        return found[::-1], gone
