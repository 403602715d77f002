"""Letting contestants take turns, and reading what the turns cost."""

import asyncio
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager
from statistics import median
from typing import NamedTuple

import jobs
from load import cpu_seconds, memory_mb

_SETTLE_SECONDS = 0.1  # Work that a program puts off, such as writing audit records, counts too.
_GLANCE_SECONDS = 0.15
_LAUNCHES = 3
_PATIENCE = 120
_BEGAN = time.monotonic()


class Effort(NamedTuple):
    rounds: int
    seconds: float


class Figures(NamedTuple):
    cpu_us: float  # For each request.
    p50_ms: float
    p99_ms: float
    rss_mb: float
    peak_mb: float


def say(progress):
    minutes, seconds = divmod(int(time.monotonic() - _BEGAN), 60)
    print(f"{minutes}:{seconds:02} {progress}", file=sys.stderr, flush=True)


def era_for(contestant, era):
    return era if contestant.is_modern else "legacy"


@asynccontextmanager
async def all_started(contestants, era):
    async with AsyncExitStack() as stack:
        started = [await stack.enter_async_context(c.start(era_for(c, era))) for c in contestants]
        for contestant, running in zip(contestants, started, strict=True):
            calls = 0
            while calls < contestant.warming_calls:
                calls += len(await _turn(running, jobs.echo, 8, 0.2))
        await asyncio.gather(*map(_come_to_rest, started))
        yield started


async def _come_to_rest(running):
    """A first call may set off work that belongs to starting, such as storing a catalogue."""
    await _turn(running, jobs.echo, 1, 0)
    async with asyncio.timeout(_PATIENCE):
        before = 0
        while (now := cpu_seconds(running.pid)) - before > _GLANCE_SECONDS / 20:
            before = now
            await asyncio.sleep(_GLANCE_SECONDS)


async def _turn(running, job, callers, seconds):
    async with asyncio.timeout(seconds + _PATIENCE):
        return await running.turn(job, callers, seconds)


async def _rounds(entrants, callers, effort):
    """The CPU and the latencies of each entrant. The order is reversed from round to round."""
    spent, latencies = [0.0 for _ in entrants], [[] for _ in entrants]
    for number in range(effort.rounds):
        for index, (running, job) in list(enumerate(entrants))[:: -1 if number % 2 else 1]:
            before = cpu_seconds(running.pid)
            latencies[index] += await _turn(running, job, callers, effort.seconds)
            await asyncio.sleep(_SETTLE_SECONDS)
            spent[index] += cpu_seconds(running.pid) - before
    return spent, latencies


async def take_turns(entrants, callers, effort):
    """Figures for each pair of a running program and its job, after a round that warms them up."""
    await _rounds(entrants, callers, Effort(1, effort.seconds))
    spent, latencies = await _rounds(entrants, callers, effort)
    return list(map(_figures, (running.pid for running, _ in entrants), spent, latencies))


def _figures(pid, cpu, latencies):
    latencies.sort()
    p50, p99 = (latencies[int(len(latencies) * share)] * 1e3 for share in (0.5, 0.99))
    return Figures(cpu / len(latencies) * 1e6, p50, p99, memory_mb(pid), memory_mb(pid, "VmHWM"))


async def start_times(contestants):
    """For each, the milliseconds from its launch to its first result, and its memory then."""
    samples = [[] for _ in contestants]
    for _ in range(_LAUNCHES):
        for contestant, taken in zip(contestants, samples, strict=True):
            async with contestant.start("legacy") as running:
                await _turn(running, jobs.echo, 1, 0)
                elapsed = time.perf_counter() - running.launched
                taken.append((elapsed * 1e3, memory_mb(running.pid)))
    return [tuple(map(median, zip(*taken, strict=True))) for taken in samples]
