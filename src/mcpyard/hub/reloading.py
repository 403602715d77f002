"""Keeping a hub in step with its configuration file."""

import asyncio
import logging
from pathlib import Path

from mcpyard.config.following import edits, fingerprint
from mcpyard.config.home import Home
from mcpyard.config.launch import variables_file
from mcpyard.config.model import Config, default_config
from mcpyard.config.reading import read_config
from mcpyard.hub.hub import Hub
from mcpyard.wire.errors import ConfigError

log = logging.getLogger("mcpyard")


class Source:
    """The file that was named or, failing that, the user's own, which need not exist yet."""

    def __init__(self, path: Path | None, home: Home) -> None:
        self.path = path.absolute() if path else home.config_file
        self.fault: ConfigError | None = None  # Why the latest edit is not in force.
        self._optional = path is None
        self._files = [self.path, variables_file(home)]
        self._read_at = fingerprint(self._files)

    def read(self) -> Config:
        if self._optional and not self.path.exists():
            return default_config()
        config = read_config(self.path)
        self._optional = False
        return config

    async def follow(self, hub: Hub) -> None:
        async for _ in edits(self._files, self._read_at):
            try:
                config = await asyncio.to_thread(self.read)
            except ConfigError as error:
                self.fault = error
                log.error("%s The last good configuration stays in force.", error.message)
                continue
            self.fault = None
            for warning in config.warnings:
                log.warning("%s", warning)
            await hub.reconfigure(config)
            log.info("%s was reloaded.", self.path)
