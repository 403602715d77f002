"""The servers as one principal sees them in one project, and the catalogue that they make."""

import asyncio
import time
from collections.abc import Callable

from mcpyard.config.model import Config, Settings
from mcpyard.core.background import within
from mcpyard.core.subscriptions import Broadcast
from mcpyard.hub.bundles import Bundles, Selection
from mcpyard.hub.catalogue import Catalogue, Note
from mcpyard.hub.guards.pins import Pins
from mcpyard.hub.guards.policy import Policy
from mcpyard.hub.recipe import Scope
from mcpyard.hub.upstream import Upstream
from mcpyard.hub.uris import Links
from mcpyard.hub.view import View
from mcpyard.wire.fields import Fields
from mcpyard.wire.methods import LISTS, TOOLS, ListKind

FIRST_LIST_SECONDS = 4.0
_REFRESH_SECONDS = 1.0


class Workspace:
    def __init__(
        self, scope: Scope, config: Config, pins: Pins, report: Callable[[Note], None]
    ) -> None:
        self.scope = scope
        self.config = config
        self.pins = pins
        self.upstreams: dict[str, Upstream] = {}
        self.reach: Bundles = frozenset()  # It has only the servers that these bundles may use.
        self.report = report
        self.calls = 0  # Those that are at a server, which may be one that others share.
        self._windows: dict[Bundles, Window] = {}
        self._links = Links()
        self._catalogue: Catalogue | None = None
        self._deadlines: dict[str, float] = {}

    @property
    def catalogue(self) -> Catalogue:
        if self._catalogue is None:
            listings = {key: upstream.listing for key, upstream in self.upstreams.items()}
            self._catalogue = Catalogue(self.config, listings, self._links, self.pins)
            for note in self._catalogue.notes:
                self.report(note)
        return self._catalogue

    @property
    def is_watched(self) -> bool:
        return any(window.broadcast for window in self._windows.values())

    def window(self, bundles: Bundles) -> "Window":
        if bundles not in self._windows:
            self._windows[bundles] = Window(self, bundles)
        return self._windows[bundles]

    def reconfigure(self, config: Config, upstreams: dict[str, Upstream]) -> None:
        before, self.config, self.upstreams = self.config.settings, config, upstreams
        self._deadlines.clear()
        for upstream in upstreams.values():
            if upstream.entry.pin:
                self.pins.notice(upstream)
        self.changed()
        for bundles, window in list(self._windows.items()):
            if _manner(before, bundles) != _manner(config.settings, bundles):
                window.broadcast.publish(TOOLS.changed, {})

    def changed(self) -> None:
        self._catalogue = None
        for window in self._windows.values():
            window.changed()

    def relay(self, key: str, method: str, params: Fields) -> None:
        """Pass on what a server said outside any call."""
        for window in self._windows.values():
            if window.broadcast and key in window.view.heard:
                window.broadcast.publish(method, params)

    async def settle(self, keys: list[str], kind: ListKind | None) -> None:
        """Wait, but not for long, for those of these servers whose listing is on its way.

        Each server's allowance runs from the first request that waits for it, and is not given
        again, so a hung server delays a client once, not once for each list.
        """
        now, waits = time.monotonic(), {}
        for key in keys:
            upstream = self.upstreams[key]
            if kind:
                upstream.refresh_if_stale(kind)
            if upstream.unsettled:
                allowance = FIRST_LIST_SECONDS if upstream.state == "starting" else _REFRESH_SECONDS
                if (remaining := self._deadlines.setdefault(key, now + allowance) - now) > 0:
                    waits[upstream] = remaining
            else:
                self._deadlines.pop(key, None)
        if waits:
            await asyncio.gather(*map(self._wait_for, waits, waits.values()))
        await self.reviewed()

    async def reviewed(self) -> None:
        """Wait until it is known which definitions of pinned servers may be offered."""
        if self.pins.is_reviewing and any(u.entry.pin for u in self.upstreams.values()):
            await self.pins.settled()

    async def _wait_for(self, upstream: Upstream, seconds: float) -> None:
        try:
            await within(seconds, upstream.settled())
        except TimeoutError:
            return
        self._deadlines.pop(upstream.key, None)


def _manner(settings: Settings, bundles: Bundles) -> object:
    """What makes the same tools be listed in another way."""
    entries = (settings.bundles.get(name) for name in sorted(bundles or ()))
    return settings.clients, [entry and (entry.search, entry.pinned) for entry in entries]


class Window:
    """One endpoint's hold on a workspace: its current view, and the clients that follow it."""

    def __init__(self, workspace: Workspace, bundles: Bundles) -> None:
        self.workspace = workspace
        self.broadcast = Broadcast()
        self._bundles = bundles
        self._view: View | None = None
        self._announced: View | None = None

    @property
    def view(self) -> View:
        if self._view is None:
            config = self.workspace.config
            selection = None if self._bundles is None else Selection(self._bundles, config)
            policy = Policy(config, self.workspace.scope.principal)
            self._view = View(self.workspace.catalogue, selection, policy)
            self._announced = self._announced or self._view
            for note in self._view.notes(config.enabled):
                self.workspace.report(note)
        return self._view

    def changed(self) -> None:
        """Changes within one turn of the loop are merged and announced together."""
        if self._view is not None:
            self._view = None
            asyncio.get_running_loop().call_soon(self._announce)

    def _announce(self) -> None:
        before, now = self._announced, self.view
        self._announced = now
        changed = (k.changed for k in LISTS.values() if before and before.pages[k] != now.pages[k])
        for method in dict.fromkeys(changed):
            self.broadcast.publish(method, {})

    async def settle(self, kind: ListKind | None = None) -> None:
        await self.workspace.settle(self.view.servers, kind)

    async def locate(self, uri: str) -> list[tuple[Upstream, str]]:
        """The servers to ask for a resource, likeliest first, each with its spelling of the URI."""
        places = self.view.routes.owners(uri)
        if not places:
            await self.settle()
            places = self.view.routes.owners(uri) or self.view.routes.guesses(uri)
        allowed = (place for place in places if self.view.in_bundle(*place))
        return [(self.workspace.upstreams[key], own_uri) for key, own_uri in allowed]
