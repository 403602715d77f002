"""How one server is started for one scope, and how to tell when that has changed."""

import hashlib
import os
from contextlib import suppress

from msgspec import Struct

from mcpyard.config.launch import Launch
from mcpyard.config.model import Config
from mcpyard.store.catalogues import Shelf
from mcpyard.transport.dialing import Command
from mcpyard.wire.errors import ConfigError

_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar")


class Scope(Struct, frozen=True):
    """Callers with the same scope share processes; no others do."""

    principal: str
    project: str
    roots: tuple[tuple[str, str | None], ...] = ()


class Recipe(Struct, frozen=True):
    """Two recipes are equal if starting again would give the same server."""

    shelf: Shelf
    uses_project: bool  # Then another project's listing says little about this one's.
    is_local: bool  # A process, which can see its working directory.


def recipe_for(config: Config, key: str, scope: Scope) -> Recipe:
    entry = config.servers[key]
    settings: list[object] = [entry.builtin, entry.protocol, entry.sampling, entry.elicitation]
    if entry.builtin == "agents":
        settings.append([(n, a.description, a.url) for n, a in config.settings.agents.items()])
    uses_project = False
    try:
        launch = Launch(config.path, key, entry, scope.project)
        place = None if entry.builtin else launch.unconfined_target().place
        if isinstance(place, Command):
            paths = [os.path.join(place.cwd or "", word) for word in place.argv]
            # With the project's path left out, one project's listing can stand in for another's.
            cwd = place.cwd if os.path.isabs(entry.cwd or "") else entry.cwd
            settings += place.argv, sorted(place.env.items()), cwd, _edit_times(paths)
            words = zip(place.argv, paths, strict=True)
            uses_project = any(not os.path.isabs(w) and os.path.exists(path) for w, path in words)
        else:
            settings.append(place)
        if entry.oauth is not None:
            settings.append(entry.oauth.expanded(launch.expand))
        settings.append(launch.roots())
        if (sandbox := launch.sandbox()) is not None:
            settings.append(sandbox)
    except ConfigError as error:
        settings.append(error.message)
    # `ascii`, because a path or a variable may hold bytes that are no text.
    digest = hashlib.sha256(ascii(settings).encode()).hexdigest()
    where = ascii((scope.project, *scope.roots))
    shelf = Shelf(digest, scope.principal, where, bool(scope.roots))
    return Recipe(shelf, uses_project, bool(entry.command))


def _edit_times(paths: list[str]) -> list[int]:
    """Someone who edits their own server expects to see its new tools."""
    times = []
    for path in [paths[0], *(path for path in paths[1:] if path.endswith(_SCRIPTS))]:
        with suppress(OSError, ValueError):
            times.append(os.stat(path).st_mtime_ns)
    return times
