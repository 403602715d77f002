"""The servers as one principal sees them in one project, and the endpoints that show them."""

import asyncio
import time
from collections.abc import Callable, Iterable

from mcpyard.config.model import Config, Settings
from mcpyard.core.background import within
from mcpyard.core.subscriptions import Broadcast
from mcpyard.hub.catalogue.bundles import Bundles, Selection
from mcpyard.hub.catalogue.merge import Catalogue, Links, SharedParts
from mcpyard.hub.catalogue.pins import Pins
from mcpyard.hub.catalogue.section import Note
from mcpyard.hub.catalogue.view import View
from mcpyard.hub.compat.results import Handles, Previews
from mcpyard.hub.policy import Policy
from mcpyard.hub.upstream.pool import WorkspaceKey
from mcpyard.hub.upstream.supervisor import Upstream
from mcpyard.wire.fields import Fields
from mcpyard.wire.methods import TOOLS, ListKind

FIRST_LIST_SECONDS = 4.0
_REFRESH_SECONDS = 1.0


class Workspace:
    def __init__(
        self,
        key: WorkspaceKey,
        config: Config,
        pins: Pins,
        shared: SharedParts,
        replica_id: str,
        report: Callable[[Iterable[Note]], None],
    ) -> None:
        self.key = key
        self.config = config
        self.replica_id = replica_id
        self.report = report
        self.upstreams: dict[str, Upstream] = {}
        self.endpoints: dict[Bundles, BundleEndpoint] = {}
        self.reach: Bundles = frozenset()  # It has only the servers that these bundles may use.
        self.calls = 0  # Those in progress, whose server may be one that others share.
        self.left_at: float | None = None  # When a client left, if none has come since.
        self._pins = pins
        self._shared = shared
        self._links = Links()
        self._catalogue = Catalogue(config, {}, self._links, pins, shared)
        self._is_current = True  # An outdated catalogue is kept, so that the next shares its parts.
        self._deadlines: dict[str, float] = {}

    @property
    def catalogue(self) -> Catalogue:
        if not self._is_current:
            listings = {key: upstream.listing for key, upstream in self.upstreams.items()}
            catalogue = Catalogue(self.config, listings, self._links, self._pins, self._shared)
            self._catalogue, self._is_current = catalogue, True
            self.report(catalogue.unreported())
        return self._catalogue

    @property
    def is_busy(self) -> bool:
        return self.calls > 0 or any(endpoint.broadcast for endpoint in self.endpoints.values())

    @property
    def holds_state(self) -> bool:
        """Whether dropping it would lose anything that a client could come back for."""
        own = (upstream for upstream in self.upstreams.values() if not upstream.entry.shared)
        return any(u.used and u.state in ("starting", "ready") for u in own) or any(
            endpoint.previews or endpoint.handles for endpoint in self.endpoints.values()
        )

    def endpoint(self, bundles: Bundles) -> "BundleEndpoint":
        if bundles not in self.endpoints:
            self.endpoints[bundles] = BundleEndpoint(self, bundles)
        return self.endpoints[bundles]

    def reconfigure(self, config: Config, upstreams: dict[str, Upstream]) -> None:
        before, self.config, self.upstreams = self.config.settings, config, upstreams
        self._deadlines.clear()
        for upstream in upstreams.values():
            if upstream.entry.pin:
                self._pins.notice(upstream)
        self.changed()
        for bundles, endpoint in list(self.endpoints.items()):
            if _presentation(before, bundles) != _presentation(config.settings, bundles):
                endpoint.broadcast.publish(TOOLS.changed, {})

    def changed(self) -> None:
        self._is_current = False
        for endpoint in self.endpoints.values():
            endpoint.changed()

    def relay(self, key: str, method: str, params: Fields) -> None:
        """Pass on what a server said outside any call."""
        for endpoint in self.endpoints.values():
            if endpoint.broadcast and key in endpoint.view.heard:
                endpoint.broadcast.publish(method, params)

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
        if self._pins.is_reviewing and any(u.entry.pin for u in self.upstreams.values()):
            await self._pins.settled()

    async def _wait_for(self, upstream: Upstream, seconds: float) -> None:
        try:
            await within(seconds, upstream.settled())
        except TimeoutError:
            return
        self._deadlines.pop(upstream.key, None)

    async def close(self) -> None:
        await asyncio.gather(*(endpoint.handles.close() for endpoint in self.endpoints.values()))
        self.endpoints.clear()  # They refer back to it, and would keep its catalogue alive.


def _presentation(settings: Settings, bundles: Bundles) -> object:
    """What makes the same tools be listed in another way."""
    entries = (settings.bundles.get(name) for name in sorted(bundles or ()))
    return settings.clients, [entry and (entry.search, entry.pinned) for entry in entries]


class BundleEndpoint:
    """A workspace as some bundles show it: the current view, and the clients that follow it."""

    def __init__(self, workspace: Workspace, bundles: Bundles) -> None:
        self.workspace = workspace
        self.broadcast = Broadcast()
        self.previews = Previews(workspace.replica_id)
        self.handles = Handles(workspace.replica_id)
        self._bundles = bundles
        self._view: View | None = None
        self._announced: View | None = None

    @property
    def view(self) -> View:
        if self._view is None:
            config = self.workspace.config
            selection = None if self._bundles is None else Selection(self._bundles, config)
            policy = Policy(config, self.workspace.key.principal)
            self._view = View(self.workspace.catalogue, selection, policy)
            self._announced = self._announced or self._view
            self.workspace.report(self._view.notes(config.enabled))
        return self._view

    def changed(self) -> None:
        """Changes within one turn of the loop are merged and announced together."""
        if self._view is not None:
            self._view = None
            asyncio.get_running_loop().call_soon(self._announce)

    def _announce(self) -> None:
        before, now = self._announced, self.view
        self._announced = now
        if before and self.broadcast:
            kinds = (k for k, offers in now.offers.items() if offers.differs_from(before.offers[k]))
            for method in dict.fromkeys(kind.changed for kind in kinds):
                self.broadcast.publish(method, {})

    async def settle(self, kind: ListKind | None = None) -> None:
        await self.workspace.settle(self.view.servers, kind)

    async def locate(self, uri: str) -> list[tuple[Upstream, str]]:
        """The servers to ask for a resource, likeliest first, each with its spelling of the URI."""
        places = self.view.catalogue.owners(uri)
        if not places:
            await self.settle()
            places = self.view.catalogue.owners(uri) or self.view.catalogue.guesses(uri)
        allowed = (place for place in places if self.view.in_bundle(*place))
        return [(self.workspace.upstreams[key], own_uri) for key, own_uri in allowed]
