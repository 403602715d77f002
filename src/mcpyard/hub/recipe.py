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
from mcpyard.wire.fields import encode, encode_sorted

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


def recipe_for(config: Config, key: str, scope: Scope) -> Recipe:
    entry = config.servers[key]
    settings: list[object] = [entry.builtin, entry.protocol]
    uses_project = False
    try:
        launch = Launch(config.path, key, entry, scope.project)
        place = None if entry.builtin else launch.target().place
        settings += place, launch.roots()
        if isinstance(place, Command):
            paths = [os.path.join(place.cwd or "", word) for word in place.argv]
            settings.append(_edit_times(paths))
            uses_project = any(
                not os.path.isabs(word) and os.path.exists(path)
                for word, path in zip(place.argv, paths, strict=True)
            )
    except ConfigError as error:
        settings.append(error.message)
    # With the project's path left out, one project's listing can stand in for another's.
    text = encode_sorted(settings)
    if os.path.dirname(scope.project) != scope.project:
        project = encode(scope.project)[1:-1]
        uses_project = uses_project or "${workspace" in encode(entry).decode()
        text = text.replace(b'"cwd":"%s' % project, b'"cwd":"')
    with_roots = bool(scope.roots) and not entry.roots and not entry.builtin
    digest = hashlib.sha256(text).hexdigest()
    return Recipe(Shelf(digest, scope.principal, scope.project, with_roots), uses_project)


def _edit_times(paths: list[str]) -> list[int]:
    """Someone who edits their own server expects to see its new tools."""
    times = []
    for path in [paths[0], *(path for path in paths[1:] if path.endswith(_SCRIPTS))]:
        with suppress(OSError, ValueError):
            times.append(os.stat(path).st_mtime_ns)
    return times
