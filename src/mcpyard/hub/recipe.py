"""How one server is started for one scope, and how to tell when that has changed."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from mcpyard.config.launch import Launch
from mcpyard.config.model import Config
from mcpyard.store.catalogues import Shelf
from mcpyard.transport.dialing import Address, Command
from mcpyard.wire.errors import ConfigError

_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar")


class Scope(Struct, frozen=True):
    """Callers with the same scope share processes; no others do."""

    principal: str
    project: str
    roots: tuple[tuple[str, str | None], ...] = ()


@dataclass(frozen=True)
class Recipe:
    """Two recipes of a server are equal if it is launched with the same settings.

    The other fields depend on files that the server itself may create or touch. They say whether a
    stored listing can be trusted, and are never a reason to restart it.
    """

    launch: str  # A digest.
    shelf: Shelf = field(compare=False)
    # Then another project's listing says little about this one's.
    uses_project: bool = field(compare=False)
    is_local: bool = field(compare=False)  # A process, which can see its working directory.


def recipe_for(config: Config, key: str, scope: Scope) -> Recipe:
    entry = config.servers[key]
    settings: list[object] = [entry.builtin, entry.protocol, entry.sampling, entry.elicitation]
    if entry.builtin == "agents":
        settings.append([(n, a.description, a.url) for n, a in config.settings.agents.items()])
    launched: list[object] = []  # What runs, however the entry spells it.
    listed: list[object] = []  # What its listing depends on.
    further: list[object] = []
    uses_project = False
    try:
        launch = Launch(config.path, key, entry, scope.project)
        place = None if entry.builtin else launch.unconfined_target().place
        if isinstance(place, Command):
            paths = [os.path.join(place.cwd or "", word) for word in place.argv]
            # With the project's path left out, one project's listing can stand in for another's.
            cwd = place.cwd if os.path.isabs(entry.cwd or "") else entry.cwd
            launched += place.argv, sorted(place.env.items()), place.cwd
            listed += place.argv, sorted(place.env.items()), cwd, _edit_times(paths)
            words = zip(place.argv, paths, strict=True)
            uses_project = any(not os.path.isabs(w) and os.path.exists(path) for w, path in words)
        else:
            listed.append(place)
            if isinstance(place, Address):
                launched.append(replace(place, headers=dict(sorted(place.headers.items()))))
        if entry.oauth is not None:
            further.append(entry.oauth.expanded(launch.expand))
        further.append(launch.roots())
        if (sandbox := launch.sandbox()) is not None:
            further.append(sandbox)
    except ConfigError as error:
        further.append(error.message)
    where = ascii((scope.project, *scope.roots))
    shelf = Shelf(_digest(settings + listed + further), scope.principal, where, bool(scope.roots))
    return Recipe(_digest(settings + launched + further), shelf, uses_project, bool(entry.command))


def _digest(settings: list[object]) -> str:
    # `ascii`, because a path or a variable may hold bytes that are no text.
    return hashlib.sha256(ascii(settings).encode()).hexdigest()


def _edit_times(paths: list[str]) -> list[int]:
    """Someone who edits their own server expects to see its new tools."""
    times = []
    for path in [paths[0], *(path for path in paths[1:] if path.endswith(_SCRIPTS))]:
        with suppress(OSError, ValueError):
            times.append(os.stat(path).st_mtime_ns)
    return times
