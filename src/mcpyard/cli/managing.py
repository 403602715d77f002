"""What the `registry` and `bundle` commands share. They use the database, which hubs follow."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec
from msgspec import Struct

from mcpyard.cli.sharing import _errand as errand
from mcpyard.cli.terminal import say, show, show_json
from mcpyard.config.home import Home
from mcpyard.config.model import Config
from mcpyard.hub.reloading import Source
from mcpyard.store.additions import revision_of_additions
from mcpyard.store.database import Database
from mcpyard.transport import loop

T = TypeVar("T")

_PATIENCE_SECONDS = 15
_POLL_SECONDS = 0.05

config_option = click.option(
    "--config",
    type=click.Path(path_type=Path),
    help="The hub's file. The default is the running hub's, or else your own.",
)


class Yard(Struct):
    home: Home
    database: Database
    hub: dict[str, Any] | None  # The running hub's status.
    config_path: Path | None

    def file(self) -> Config:
        return Source(self.config_path, self.home).read_file()


def manage(work: Callable[[Yard], Awaitable[T]], config: Path | None = None) -> T:
    """Returns once the running hub has taken up what the work changed."""

    async def main() -> T:
        home = Home.find()
        hub = await errand(home, "status")
        path = config or (Path(hub["config"]) if hub and hub["config"] else None)
        database = Database(home.database_file)
        try:
            before = await database.run(revision_of_additions)
            result = await work(Yard(home, database, hub, path))
            after = await database.run(revision_of_additions)
        finally:
            await database.close()
        if after != before:
            await _wait_for_hub(home, after)
        return result

    return loop.run(main())


async def _wait_for_hub(home: Home, revision: int) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (hub := await errand(home, "status")) and hub.get("databaseRevision", -1) < revision:
        if time.monotonic() > deadline or "databaseRevision" not in hub:
            say("It is saved, but the running hub has not taken it up. `mcpyard stop` restarts it.")
            return
        await asyncio.sleep(_POLL_SECONDS)


def plain(value: Any) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value))


def report(value: Any, text: str, *, as_json: bool) -> None:
    if as_json:
        show_json(plain(value))
    else:
        show(text)


def one_line(text: str) -> str:
    """A stranger's text must not be able to pass for a line of ours."""
    return " ".join(text.split())


def release(text: str) -> tuple[str, str | None]:
    name, _, version = text.strip().partition("@")
    return name, version or None
