"""`Hub`: many servers behind one handler, for commands and for programs that embed it."""

import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from mcpyard.app.reload import ConfigSource
from mcpyard.app.runtime import Runtime
from mcpyard.auth.tokens import owner_token
from mcpyard.config.home import Home
from mcpyard.core.background import Lifespan
from mcpyard.core.call import Call, Middleware, Outcome
from mcpyard.era.inbound.service import Service
from mcpyard.server.serve import MountedApp

if TYPE_CHECKING:
    from mcpyard.web.serve import HubMount


class Hub(Runtime):
    """All the servers of one configuration, with its guards and its audit log.

    Open it with `async with`, give it to a `Client`, or mount `asgi()`. Raises `ConfigError`.

    Args:
        config: An mcpServers file, whose edits are followed, or a mapping of the same shape. By
            default it is `mcp.json` in the home.
        home: The folder for its database, its token and its `.env`. By default it is the user's.
        middleware: Runs before any that the configuration names. The first is the outermost.
        database_url: PostgreSQL, in place of the file in `home`.
    """

    def __init__(
        self,
        config: str | os.PathLike[str] | Mapping[str, Any] | ConfigSource | None = None,
        *,
        home: str | os.PathLike[str] | None = None,
        middleware: Sequence[Middleware] = (),
        database_url: str | None = None,
    ) -> None:
        if callable(middleware):
            raise TypeError("middleware is a list, as in middleware=[redact].")
        if not isinstance(config, ConfigSource):
            place = (Home.find() if home is None else Home.at(home)).with_database(database_url)
            given = Path(config).expanduser() if isinstance(config, str | os.PathLike) else config
            config = ConfigSource(given, place, hosts_registry=True)
        super().__init__(config, middleware)
        self._middleware = list(middleware)
        self._lifespan = Lifespan(self._open)
        self._has_run = False
        self._mount: HubMount | None = None

    @property
    def token(self) -> str:
        """The owner's bearer token for `asgi()`: MCPYARD_TOKEN, or the one kept in the home."""
        return owner_token(self.home)

    def asgi(self, *, allowed_hosts: Iterable[str] = ()) -> MountedApp:
        """An application with all of the hub's paths. Name the hosts that it is reached by."""
        from mcpyard.web.serve import HubMount

        if self._mount:
            raise RuntimeError("A hub has one application. Mount the one that you have again.")
        hosts = [allowed_hosts] if isinstance(allowed_hosts, str) else list(allowed_hosts)
        self._mount = HubMount(self, hosts)
        if self._lifespan.ready:
            self._mount.open()
        return MountedApp(self._mount, self._mount.drain, self._lifespan)

    async def __aenter__(self) -> Self:
        await self._lifespan.acquire()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._lifespan.release()

    async def __call__(self, call: Call) -> Outcome:
        if not self._lifespan.ready:
            raise RuntimeError("The hub is not open. Use it inside `async with hub`.")
        return await self.pipeline(call)

    @asynccontextmanager
    async def _serving(self) -> AsyncIterator[Service]:
        async with self:
            self.begin_serving(lists_own=False, takes_queue=False)
            yield self.service

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[None]:
        if self._has_run:  # Parts that were closed are not used again.
            Runtime.__init__(self, self.source, self._middleware)
        self._has_run = True
        async with self.running():
            if self._mount:
                self._mount.open()
            yield
