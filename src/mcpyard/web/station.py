"""A hub with all that is assembled around it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from mcpyard.audit.log import AuditLog
from mcpyard.config.home import Home
from mcpyard.core.background import Background
from mcpyard.hub.hub import Hub
from mcpyard.hub.reloading import Source
from mcpyard.monitor.monitor import Monitor
from mcpyard.web.agent_host import AgentHost
from mcpyard.web.page import Page


class Station:
    def __init__(self, hub: Hub, source: Source, home: Home) -> None:
        self.hub = hub
        self.source = source
        self.home = home
        self.audit = AuditLog(hub, home)
        self.monitor = Monitor(hub)
        self.agents = AgentHost(hub, home)
        self.page = Page()
        self.stopping = asyncio.Event()
        source.join(hub)

    @asynccontextmanager
    async def running(self, *, open_own: bool) -> AsyncIterator[None]:
        """With `open_own`, the servers of the hub's own project are listed at once."""
        hub, background = self.hub, Background()
        async with self.audit, hub, self.monitor, self.agents:
            if open_own:
                background.spawn(hub.open(hub.own_scope))
            background.spawn(self.source.follow(hub))
            background.spawn(hub.changes.follow())
            try:
                yield
            finally:
                await background.close()
