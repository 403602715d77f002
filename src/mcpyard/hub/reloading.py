"""Keeping a hub in step with its configuration file, and with what the database adds to it."""

import asyncio
import logging
from pathlib import Path

from msgspec.structs import replace

from mcpyard.config.following import edits, fingerprint
from mcpyard.config.home import Home
from mcpyard.config.launch import variables_file
from mcpyard.config.model import Config, default_config
from mcpyard.config.reading import read_config
from mcpyard.hub.hub import Hub
from mcpyard.store.additions import Additions, read_additions, revision_of_additions
from mcpyard.store.database import Database, StoreError
from mcpyard.wire.errors import ConfigError

log = logging.getLogger("mcpyard")

_POLL_SECONDS = 0.5
_RETRY_SECONDS = 5


class Source:
    """The file that was named or, failing that, the user's own, which need not exist yet."""

    def __init__(self, path: Path | None, home: Home) -> None:
        self.path = path.absolute() if path else home.config_file
        self.file = default_config()  # What the file alone says.
        self.fault: ConfigError | None = None  # Why the latest edit is not in force.
        self.database_fault: StoreError | None = None
        self.revision = 0  # Of the additions that are in force.
        self._additions = Additions()
        self._database_file = home.database_file
        self._optional = path is None
        self._files = [self.path, variables_file(home)]
        self._read_at = fingerprint(self._files)
        self._applying = asyncio.Lock()

    def read(self) -> Config:
        """For a hub that is about to start."""
        self.file = self.read_file()
        try:
            if self._has_database():
                self._additions = Database.once(self._database_file, read_additions)
        except StoreError as error:
            self.database_fault = error
        self.revision = self._additions.revision
        config = merged(self.file, self._additions)
        if self.database_fault:
            config.warnings.append(self._complaint("are missing"))
        return config

    def read_file(self) -> Config:
        if self._optional and not self.path.exists():
            return default_config()
        config = read_config(self.path)
        self._optional = False
        return config

    async def follow(self, hub: Hub) -> None:
        await asyncio.gather(self._follow_file(hub), self._follow_database(hub))

    async def catch_up(self, hub: Hub) -> None:
        """Returns once all that the database now holds is in force."""
        async with self._applying:
            revision = await hub.database.run(revision_of_additions)
            if revision != self.revision or self.database_fault:
                self._additions = await hub.database.run(read_additions)
                self.database_fault = None
                await self._apply(hub, already_said=hub.config.warnings)

    async def _follow_file(self, hub: Hub) -> None:
        async for _ in edits(self._files, self._read_at):
            try:
                file = await asyncio.to_thread(self.read_file)
            except ConfigError as error:
                self.fault = error
                log.error("%s The last good configuration stays in force.", error.message)
                continue
            async with self._applying:
                self.file, self.fault = file, None
                await self._apply(hub, already_said=[])
            log.info("%s was reloaded.", self.path)

    async def _follow_database(self, hub: Hub) -> None:
        while True:
            await asyncio.sleep(_RETRY_SECONDS if self.database_fault else _POLL_SECONDS)
            try:
                if self._has_database():
                    await self.catch_up(hub)
            except StoreError as error:
                if not self.database_fault:
                    log.error("%s", self._complaint("stay as they were"))
                self.database_fault = error

    async def _apply(self, hub: Hub, already_said: list[str]) -> None:
        config = merged(self.file, self._additions)
        for warning in config.warnings:
            if warning not in already_said:
                log.warning("%s", warning)
        await hub.reconfigure(config)
        self.revision = self._additions.revision

    def _has_database(self) -> bool:
        return fingerprint([self._database_file]) != [None]

    def _complaint(self, consequence: str) -> str:
        return (
            f"{self._database_file} cannot be read, so the servers enabled from the registry and "
            f"the stored bundles {consequence}. `mcpyard registry enabled` gives the cause."
        )


def merged(file: Config, additions: Additions) -> Config:
    """Where both use one name, the file's stays."""
    servers, bundles, warnings = dict(file.servers), dict(file.settings.bundles), [*file.warnings]
    taken = {*file.servers, *map(file.prefix_of, file.enabled)}
    where = file.path or "the built-in configuration"
    for key, server in additions.servers.items():
        if key in taken:
            warnings.append(f'{server.release} is left out: {where} has its own server "{key}".')
        else:
            servers[key] = server.entry
    for name, bundle in additions.bundles.items():
        clash = "bundle" if name in bundles else "server"
        # A stranger's patterns must not come to mean one of the file's servers.
        if theirs := name if name in bundles else min(taken & {*bundle.servers}, default=None):
            warnings.append(
                f'The stored bundle "{name}" is left out: {where} has its own {clash} "{theirs}".'
            )
        else:
            bundles[name] = bundle.entry
    settings = replace(file.settings, bundles=bundles)
    return replace(file, servers=servers, settings=settings, warnings=warnings)
