"""Keeping a hub in step with its configuration file, and with what the database adds to it."""

import asyncio
import logging
from functools import partial
from pathlib import Path

from msgspec.structs import fields

from mcpyard.config.following import edits, fingerprint
from mcpyard.config.home import Home
from mcpyard.config.launch import variables_file
from mcpyard.config.model import Config, default_config
from mcpyard.config.reading import read_config
from mcpyard.core.call import OWNER
from mcpyard.core.exchange import Event
from mcpyard.hub.hub import Hub
from mcpyard.hub.joining import joined
from mcpyard.store.additions import ADDITIONS, Additions, read_additions
from mcpyard.store.database import Database, StoreError, database_exists
from mcpyard.wire.errors import ConfigError
from mcpyard.wire.text import well_formed

log = logging.getLogger("mcpyard")


class Source:
    """The file that was named or, failing that, the user's own, which need not exist yet.

    The database's additions join the user's own file, and any file of a hub that `hosts_registry`.
    """

    def __init__(self, path: Path | None, home: Home, *, hosts_registry: bool = False) -> None:
        self.path = path.absolute() if path else home.config_file
        self.file = default_config()  # The last good one, without the additions.
        self.fault: ConfigError | None = None  # Why the latest edit is not in force.
        self._optional = path is None
        self._files = [self.path, variables_file(home)]
        self._read_at = fingerprint(self._files)
        self._database = home.database_file if hosts_registry or path is None else None
        self._additions = Additions()
        self._changing = asyncio.Lock()

    def read_file(self) -> Config:
        if not self._optional or self.path.exists():
            self.file, self._optional = read_config(self.path), False
        return self.file

    def read(self) -> Config:
        file = self.read_file()
        if self._database and database_exists(self._database):
            try:
                self._additions = Database.once(self._database, read_additions)
            except StoreError as error:
                log.error("%s Enabled servers and stored bundles are missing.", error.message)
        return joined(file, self._additions)

    def join(self, hub: Hub) -> None:
        """Have the hub take up changes to the additions."""
        if self._database:
            hub.changes.on(ADDITIONS, partial(self._refresh, hub))

    async def follow(self, hub: Hub) -> None:
        async for _ in edits(self._files, self._read_at):
            try:
                before = self.file
                await asyncio.to_thread(self.read_file)
                # First, since the edit may be the one that turns the audit log off.
                self._announce(hub, "ok", changed=_differences(before, self.file))
                async with self._changing:
                    await self._apply(hub)
            except ConfigError as error:
                self.fault = error
                self._announce(hub, "refused", reason=error.message)
                log.error("%s The last good configuration stays in force.", error.message)
            except Exception:  # The next edit must still be noticed.
                log.exception("Unexpected error while reloading %s.", self.path)
            else:
                self.fault = None
                log.info("%s was reloaded.", self.path)

    def _announce(self, hub: Hub, outcome: str, **details: object) -> None:
        details["file"] = well_formed(str(self.path))
        hub.recorder.announce(Event("admin", OWNER.principal, "reload", outcome, details))

    async def _refresh(self, hub: Hub) -> None:
        async with self._changing:
            before, self._additions = self._additions, await hub.database.run(read_additions)
            if self._additions != before:
                await self._apply(hub)

    async def _apply(self, hub: Hub) -> None:
        config = joined(self.file, self._additions)
        for warning in config.warnings:
            if warning not in hub.config.warnings:
                log.warning("%s", warning)
        await hub.reconfigure(config)


def _differences(old: Config, new: Config) -> list[str]:
    """Only the keys, since any value may be a secret."""
    keys = old.servers | new.servers
    return [
        *(f"mcpServers.{key}" for key in keys if old.servers.get(key) != new.servers.get(key)),
        *(
            key.encode_name
            for key in fields(new.settings)
            if getattr(old.settings, key.name) != getattr(new.settings, key.name)
        ),
    ]
