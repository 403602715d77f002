"""What the `registry` and `bundle` commands work with, whether or not a hub is running."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from mcpyard.cli.terminal import log_to_stderr, show, show_json
from mcpyard.cli.visiting import errand
from mcpyard.config.home import Home
from mcpyard.hub.reloading import Source
from mcpyard.hub.status import ServerStatus
from mcpyard.registry.bundles import Bundles
from mcpyard.registry.enabling import Enabling
from mcpyard.registry.entries import Entries
from mcpyard.store.database import Database
from mcpyard.transport import loop

T = TypeVar("T")


class Desk(Struct):
    home: Home
    database: Database
    source: Source  # The running hub's file, or else the user's own.
    health: list[ServerStatus]

    @property
    def entries(self) -> Entries:
        return Entries(self.database)

    @property
    def enabling(self) -> Enabling:
        return Enabling(self.database, self.source.read_file())

    @property
    def bundles(self) -> Bundles:
        return Bundles(self.database, self.source.read_file())


def at_desk(work: Callable[[Desk], Awaitable[T]]) -> T:
    """When it returns, a running hub has taken up whatever the work changed."""
    log_to_stderr()
    home = Home.find()

    async def main() -> T:
        status = await errand(home, "status") or {}
        file = Path(status["config"]) if status.get("config") else None
        health = msgspec.convert(status.get("servers", []), list[ServerStatus])
        database = Database(home.database_file)
        try:
            return await work(Desk(home, database, Source(file, home, hosts_registry=True), health))
        finally:
            await database.close()
            await errand(home, "refresh")

    return loop.run(main())


def report(value: Any, as_json: bool, lines: list[str]) -> None:
    if as_json:
        show_json(msgspec.json.decode(msgspec.json.encode(value)))
    else:
        for line in lines:
            show(line)


def one_line(text: str) -> str:
    """A publisher's text must not be able to pass for a line of ours."""
    return " ".join(text.split())
