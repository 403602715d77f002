"""Clients for all the servers of one `mcpServers` file."""

import asyncio
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from mcpyard.client.client import Client
from mcpyard.config.home import Home
from mcpyard.config.launch import Launch
from mcpyard.config.model import ServerEntry
from mcpyard.config.reading import read_config
from mcpyard.transport.dialing import Destination
from mcpyard.wire.errors import MCPError

if TYPE_CHECKING:
    from mcpyard.auth.oauth.options import OAuth

log = logging.getLogger("mcpyard")

_ENTRY_KEYS = ("headers", "env", "cwd", "transport", "protocol")


class ClientGroup(Mapping[str, Client]):
    """Maps each server's key to its open client. `options` are those of `Client`, for all of them.

    The servers connect together. One that cannot is left out, and its error is in `failures`.
    """

    def __init__(self, config: str | Path, **options: Any) -> None:
        if misplaced := [key for key in _ENTRY_KEYS if key in options]:
            raise TypeError(f"Set {' and '.join(misplaced)} in each server's entry in the file.")
        self.failures: dict[str, MCPError] = {}
        self._config = read_config(Path(config).expanduser())
        for warning in self._config.warnings:
            log.warning("%s", warning)
        auth = options.get("auth")
        if auth and (auth.client_id or auth.private_key):  # It would go to every server's issuer.
            raise TypeError('Set a client id or key under "oauth", in the entry of its own server.')
        self._options = options
        self._clients: dict[str, Client] = {}

    async def __aenter__(self) -> Self:
        if self._clients:
            raise RuntimeError("This group is already open. Share it, or make another.")
        self.failures.clear()
        try:
            async with asyncio.TaskGroup() as group:
                for key in self._config.enabled:
                    group.create_task(self._open(key))
        except BaseException:
            await self.close()
            raise
        return self

    async def _open(self, key: str) -> None:
        entry = self._config.servers[key]
        launch = Launch(self._config.path, key, entry, os.getcwd(), Home.find())
        if entry.tools or entry.include_tools is not None:
            log.warning("%s: only the hub hides and changes tools; a client sees them all.", key)
        try:
            roots = [root["uri"] for root in launch.roots()]
            options = {"roots": roots, "timeout": entry.call_timeout, **self._options}
            target = launch.target()
            options["auth"] = _auth(target, launch, entry, options.get("auth"))
            self._clients[key] = await Client(target, **options).__aenter__()
        except MCPError as error:
            log.warning("%s is left out. %s", key, error.message)
            self.failures[key] = error

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def close(self) -> None:
        clients, self._clients = self._clients, {}
        await asyncio.gather(*(client.close() for client in clients.values()))

    def __getitem__(self, key: str) -> Client:
        if key in self.failures:
            raise KeyError(f"{key} did not connect. {self.failures[key].message}")
        return self._clients[key]

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._config.servers if key in self._clients)

    def __len__(self) -> int:
        return len(self._clients)


def _auth(
    target: Destination, launch: Launch, entry: ServerEntry, common: "OAuth | None"
) -> "OAuth | None":
    if not (entry.url and (common or entry.oauth)):
        return None
    from mcpyard.auth.oauth.attaching import wants_login
    from mcpyard.auth.oauth.options import OAuth, configured

    if not wants_login(target, entry.oauth):
        return None
    return configured(common or OAuth(), entry.oauth, launch)
