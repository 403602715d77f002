"""The captured traffic, and its statistics."""

from collections.abc import AsyncIterator
from typing import Annotated

from msgspec import Meta, Struct

from mcpyard.app.runtime import Runtime
from mcpyard.monitor.reading import CaptureReader
from mcpyard.monitor.replay.saving import trace_lines
from mcpyard.monitor.replay.trace_file import TraceLine
from mcpyard.monitor.statistics import DAY, TrafficStatistics
from mcpyard.monitor.traffic import TrafficDetail, TrafficFilter, TrafficPage
from mcpyard.web.routes import ApiRoute


class TrafficExport(TrafficFilter):
    follow: bool = False  # Go on with each exchange as it ends.


class StatisticsQuery(Struct, forbid_unknown_fields=True):
    seconds: Annotated[int, Meta(ge=5, le=DAY)] = 900  # How far back.
    server: str | None = None
    name: str | None = None  # The server's own name for a tool or prompt.


def traffic_routes(hub: Runtime) -> list[ApiRoute]:
    monitor = hub.monitor
    reader = CaptureReader(monitor.capture, hub.masker)

    async def list_traffic(query: TrafficFilter) -> TrafficPage:
        """A summary of each exchange that is kept, running ones included."""
        return await reader.page(query)

    async def follow_traffic(query: TrafficFilter) -> AsyncIterator[TrafficPage]:
        """First what is kept, then the exchanges that begin or end, a few at a time."""
        async for page in reader.pages(query):
            yield page

    async def export_traffic(query: TrafficExport) -> AsyncIterator[TrafficDetail]:
        """Each exchange that has ended, in full."""
        async for detail in reader.details(query, follow=query.follow):
            yield detail

    async def record_traffic(query: TrafficExport) -> AsyncIterator[TraceLine]:
        """The lines of a trace for `mcpyard replay`."""
        lines = trace_lines(hub.dispatcher, reader, query, follow=query.follow)
        async for line in lines:
            yield line

    async def get_traffic(id: str) -> TrafficDetail:
        """One exchange, with the messages of both legs."""
        return await reader.detail(id)

    async def clear_traffic() -> TrafficPage:
        """Forget the exchanges that have ended."""
        monitor.capture.clear()
        return await reader.page(TrafficFilter())

    async def traffic_statistics(query: StatisticsQuery) -> TrafficStatistics:
        """Calls, errors and latency over time, by server and by tool."""
        return monitor.statistics.over(query.seconds, query.server, query.name)

    return [
        ApiRoute("GET", "/api/traffic", list_traffic),
        ApiRoute("DELETE", "/api/traffic", clear_traffic),
        ApiRoute("GET", "/api/traffic/live", follow_traffic),
        ApiRoute("GET", "/api/traffic/export", export_traffic),
        ApiRoute("GET", "/api/traffic/recording", record_traffic),
        ApiRoute("GET", "/api/traffic/statistics", traffic_statistics),
        ApiRoute("GET", "/api/traffic/{id}", get_traffic),
    ]
