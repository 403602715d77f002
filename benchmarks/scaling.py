"""How the hub's cost grows with its tools, its results and its open streams. Each gives a table."""

import asyncio
import resource
import time

import jobs
from contestants import Running, our_hub, raw_echo
from guarded import guarded_hub
from load import VERSIONS, LoadError, memory_mb
from measuring import all_started, say, take_turns
from programs import RAW_ECHO, entry
from works import BY_TOOLS

SIZES_MB = (1, 4, 10)
STREAMS = 2000
_OPENING_AT_ONCE = 50
_PATIENCE = 120


async def by_tools(eras, effort):
    rows = [["Revision", "Tools", "CPU, µs", "Over the first", "p50, ms", "p99, ms", "MB"]]
    for era in eras:
        say(f"  {VERSIONS[era]}")
        async with all_started(BY_TOOLS.values(), era) as hubs:
            found = await take_turns([(hub, jobs.echo) for hub in hubs], 1, effort)
        for count, f in zip(BY_TOOLS, found, strict=True):
            growth = f"{f.cpu_us / found[0].cpu_us:.2f}"
            rows.append([VERSIONS[era], count, f.cpu_us, growth, f.p50_ms, f.p99_ms, f.rss_mb])
    return rows


async def by_size(eras, effort):
    rows = [["Revision", "Result, MB", "CPU, ms", "CPU per MB, ms", "p50, ms", "Peak growth, MB"]]
    for era in eras:
        say(f"  {VERSIONS[era]}")
        # A hub for each size, since a process's peak cannot be told apart afterwards.
        async with all_started([our_hub(raw_echo()) for _ in SIZES_MB], era) as hubs:
            for hub in hubs:
                await hub.turn(jobs.echo, 1, 0.2)
            before = [memory_mb(hub.pid) for hub in hubs]
            fetches = [jobs.big_result(size * jobs.MB) for size in SIZES_MB]
            found = await take_turns(list(zip(hubs, fetches, strict=True)), 1, effort)
        for size, rest, f in zip(SIZES_MB, before, found, strict=True):
            cpu = f.cpu_us / 1e3
            rows.append([VERSIONS[era], size, cpu, cpu / size, f.p50_ms, f.peak_mb - rest])
    return rows


async def by_streams(eras, effort):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    rows = [["Revision", "Streams", "kB each", "CPU with none, µs", "CPU with all, µs"]]
    rows[0].append("All told of a change, ms")
    for era in eras:
        say(f"  {VERSIONS[era]}")
        async with asyncio.timeout(_PATIENCE + 2 * (effort.rounds + 1) * effort.seconds):
            rows.append([VERSIONS[era], STREAMS, *await _hold_streams(era, effort)])
    return rows


async def _hold_streams(era, effort):
    """Two hubs take turns at calls, one with the streams open. Then each stream must still work."""
    async with guarded_hub(entry(RAW_ECHO)) as bare, guarded_hub(entry(RAW_ECHO)) as busy:
        both = [Running(hub.pid, hub.launched, hub.client(era)) for hub in (bare, busy)]
        for running in both:
            await running.client.handshake()
            await running.turn(jobs.echo, 1, 0.2)
        before, streams = memory_mb(busy.pid), []
        try:
            for _ in range(STREAMS // _OPENING_AT_ONCE):
                opening = (_open_stream(busy.client(era)) for _ in range(_OPENING_AT_ONCE))
                streams += await asyncio.gather(*opening)
            each = (memory_mb(busy.pid) - before) * 1024 / STREAMS
            none, many = await take_turns([(running, jobs.echo) for running in both], 1, effort)
            busy.change_tools()
            told = await asyncio.gather(*(_told_of_change(reader) for reader, _ in streams))
        finally:
            for _, writer in streams:
                writer.close()
            for running in both:
                await running.client.close()
    return each, none.cpu_us, many.cpu_us, (max(told) - min(told)) * 1e3


async def _open_stream(client):
    await client.handshake()
    await client.close()
    reader, writer = await asyncio.open_connection(client.url.hostname, client.url.port)
    if client.era == "modern":
        wanted = {"notifications": {"toolsListChanged": True}}
        writer.write(client.encode(client.message("subscriptions/listen", wanted)))
    else:
        lines = [f"GET {client.url.path} HTTP/1.1", f"Host: {client.url.netloc}", *client.extra]
        lines += ["Accept: text/event-stream", f"Mcp-Session-Id: {client.session}", "", ""]
        writer.write("\r\n".join(lines).encode())
    head = await reader.readuntil(b"\r\n\r\n")
    if b"text/event-stream" not in head:
        raise LoadError(f"a stream was refused: {head[:300]!r}")
    return reader, writer


async def _told_of_change(reader):
    await reader.readuntil(b"notifications/tools/list_changed")
    return time.perf_counter()


SCALES = {
    "tools": ("A call, by the number of tools", by_tools),
    "sizes": ("A result, by its size", by_size),
    "streams": ("Open streams", by_streams),
}
