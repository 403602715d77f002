"""All that watches a running hub."""

from typing import Self

from mcpyard.config.home import Home
from mcpyard.config.secrets import known_secrets
from mcpyard.core.masking import Masker
from mcpyard.core.transcript import Tap
from mcpyard.core.wire_log import wire_log
from mcpyard.hub.hub import Hub
from mcpyard.monitor.capture import Capture
from mcpyard.monitor.statistics import Statistics

_MEGABYTE = 1024 * 1024


class Monitor:
    def __init__(self, hub: Hub, home: Home) -> None:
        self.capture = Capture()
        self.statistics = Statistics()
        self._hub = hub
        self._home = home
        self._config = hub.config
        self._secrets: set[str] = set()  # Earlier ones too, as the capture may still hold them.
        self._projects: set[str] = set()  # Those whose secrets are known under this configuration.
        self._masker = Masker()

    async def __aenter__(self) -> Self:
        hub, capture = self._hub, self.capture
        capture.echo = wire_log(masker=self.masker)
        hub.recorder.on_begin.append(capture.exchange_began)
        hub.recorder.on_end += capture.exchange_ended, self.statistics.count
        hub.on_reconfigure.append(self._configure)
        await self._configure()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.capture.resize(0)

    def masker(self) -> Masker:
        """Each project may have secrets of its own, in a file that an entry names."""
        projects = {scope.project for scope in (self._hub.own_scope, *self._hub.workspaces)}
        if unread := projects - self._projects:
            for project in unread:
                self._secrets |= known_secrets(self._config, self._home, project)
            self._projects, self._masker = projects, Masker(self._secrets)
        return self._masker

    async def _configure(self) -> None:
        hub, capture = self._hub, self.capture
        if self._projects:
            self.masker()
        self._config, self._projects = hub.config, set()
        self.masker()
        settings = hub.config.settings.monitor
        capture.resize(settings.capture_megabytes * _MEGABYTE if settings.capture else 0)
        echo_only = Tap(capture.echo) if capture.echo else None
        hub.service.tap = capture if settings.capture else echo_only
