"""The servers as one principal sees them in one project, and the catalogue that they make."""

import asyncio
import time
from collections.abc import Callable

from mcpyard.config.model import Config
from mcpyard.core.subscriptions import Broadcast
from mcpyard.hub.catalogue import Catalogue, Note
from mcpyard.hub.upstream import Upstream
from mcpyard.hub.uris import Links
from mcpyard.wire.methods import LISTS, ListKind

FIRST_LIST_SECONDS = 4.0
_REFRESH_SECONDS = 1.0


class Workspace:
    def __init__(
        self, config: Config, upstreams: dict[str, Upstream], report: Callable[[Note], None]
    ) -> None:
        self.config = config
        self.upstreams = upstreams
        self.broadcast = Broadcast()
        self._report = report
        self._links = Links()
        self._catalogue: Catalogue | None = None
        self._announced: Catalogue | None = None
        self._deadlines: dict[str, float] = {}

    @property
    def catalogue(self) -> Catalogue:
        if self._catalogue is None:
            listings = {key: upstream.listing for key, upstream in self.upstreams.items()}
            self._catalogue = Catalogue(self.config, listings, self._links)
            self._announced = self._announced or self._catalogue
            for note in self._catalogue.notes:
                self._report(note)
        return self._catalogue

    def reconfigure(self, config: Config, upstreams: dict[str, Upstream]) -> None:
        self.config, self.upstreams = config, upstreams
        self._deadlines.clear()
        self.changed()

    def changed(self) -> None:
        """Changes within one turn of the loop are merged and announced together."""
        if self._catalogue is not None:
            self._catalogue = None
            asyncio.get_running_loop().call_soon(self._announce)

    def _announce(self) -> None:
        before, now = self._announced, self.catalogue
        self._announced = now
        changed = (k.changed for k in LISTS.values() if before and before.pages[k] != now.pages[k])
        for method in dict.fromkeys(changed):
            self.broadcast.publish(method, {})

    async def locate(self, uri: str) -> list[tuple[Upstream, str]]:
        """The servers to ask for a resource, likeliest first, each with its spelling of the URI."""
        places = self.catalogue.routes.owners(uri)
        if not places:
            await self.settle()
            places = self.catalogue.routes.owners(uri) or self.catalogue.routes.guesses(uri)
        return [(self.upstreams[key], own_uri) for key, own_uri in places]

    async def settle(self, kind: ListKind | None = None) -> None:
        """Wait, but not for long, for the servers whose listing is on its way.

        Each server's allowance runs from the first request that waits for it, and is not given
        again, so a hung server delays a client once, not once for each list.
        """
        now, waits = time.monotonic(), {}
        for key, upstream in self.upstreams.items():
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

    async def _wait_for(self, upstream: Upstream, seconds: float) -> None:
        try:
            await asyncio.wait_for(upstream.settled(), seconds)
        except TimeoutError:
            return
        self._deadlines.pop(upstream.key, None)
