"""All that watches a running hub."""

import asyncio
import logging
import os
from typing import TYPE_CHECKING, Self

from mcpyard.core.background import Background
from mcpyard.core.extras import installing
from mcpyard.core.transcript import Tap
from mcpyard.core.wire_log import wire_log
from mcpyard.hub.hub import Hub
from mcpyard.monitor.capture import Capture
from mcpyard.monitor.statistics import Statistics

if TYPE_CHECKING:
    from mcpyard.monitor.spans import Spans

log = logging.getLogger("mcpyard")

_MEGABYTE = 1024 * 1024
_OTLP_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


class Monitor:
    def __init__(self, hub: Hub) -> None:
        self.capture = Capture()
        self.statistics = Statistics()
        self._hub = hub
        self._spans: Spans | None = None
        self._collector: str | None = None
        self._closing = Background()

    async def __aenter__(self) -> Self:
        hub, capture = self._hub, self.capture
        capture.echo = wire_log(hub.masker.known)
        hub.recorder.on_begin.append(capture.exchange_began)
        hub.recorder.on_end += capture.exchange_ended, self.statistics.count
        hub.on_reconfigure.append(self._configure)
        await self._configure()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.capture.resize(0)
        self._stop_spans()
        await self._closing.join()

    async def _configure(self) -> None:
        hub, capture = self._hub, self.capture
        settings = hub.config.settings.monitor
        capture.resize(settings.capture_megabytes * _MEGABYTE if settings.capture else 0)
        echo_only = Tap(capture.echo) if capture.echo else None
        hub.service.tap = capture if settings.capture else echo_only
        collector = settings.otlp_endpoint or _collector_in_environment()
        if collector != self._collector:
            self._collector = collector
            self._stop_spans()
            if collector:
                self._start_spans(settings.otlp_endpoint)

    def _start_spans(self, endpoint: str | None) -> None:
        """A hub that cannot report is still of use, so it goes on."""
        try:
            from mcpyard.monitor.spans import Spans

            self._spans = Spans(endpoint, self._hub.masker)
        except ImportError:
            log.warning("No spans are sent, as that needs an extra. Run: %s", installing("otel"))
        except ValueError as error:
            log.warning("No spans are sent. See the OTEL_ variables: %s", error)
        else:
            self._hub.recorder.before_forwarding.append(self._spans.forwarding)
            self._hub.recorder.on_end.append(self._spans.ended)

    def _stop_spans(self) -> None:
        spans, self._spans, recorder = self._spans, None, self._hub.recorder
        if spans:
            # New lists, since a call may be part of the way through the old ones.
            recorder.before_forwarding = [
                check for check in recorder.before_forwarding if check != spans.forwarding
            ]
            recorder.on_end = [listener for listener in recorder.on_end if listener != spans.ended]
            self._closing.spawn(asyncio.to_thread(spans.close))


def _collector_in_environment() -> str | None:
    if os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() == "none":
        return None
    return next(filter(None, map(os.environ.get, _OTLP_VARIABLES)), None)
