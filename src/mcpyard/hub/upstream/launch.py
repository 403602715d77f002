"""How one instance of a server is started, and how to tell when that has changed."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from mcpyard.config.launch import Launch
from mcpyard.config.model import Config
from mcpyard.store.catalogues import CacheKey
from mcpyard.transport.dialing import Address, Command
from mcpyard.wire.errors import ConfigError

_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar")


Roots = tuple[tuple[str, str | None], ...]


class WorkspaceKey(Struct, frozen=True):
    """Callers with the same one see the same catalogue."""

    principal: str
    project: str
    roots: Roots = ()


class InstanceKey(Struct, frozen=True):
    """Names one process of a server, or one session with it. See `pool.instance_key`."""

    server: str
    principal: str
    project: str
    roots: Roots = ()


@dataclass(frozen=True)
class LaunchSpec:
    """Two specs of a server are equal if it is launched with the same settings.

    The other fields depend on files that the server itself may create or touch. They say whether a
    stored listing can be trusted, and are never a reason to restart it.
    """

    launch: str  # A digest.
    cache_key: CacheKey = field(compare=False)
    # Then another project's listing says little about this one's.
    uses_project: bool = field(compare=False)
    is_local: bool = field(compare=False)  # A process, which can see its working directory.


def launch_spec(config: Config, key: InstanceKey, launch: Launch) -> LaunchSpec:
    entry = config.servers[key.server]
    settings: list[object] = [entry.builtin, entry.protocol, entry.sampling, entry.elicitation]
    if entry.builtin == "agents":
        settings.append([(n, a.description, a.url) for n, a in config.settings.agents.items()])
    launched: list[object] = []  # What runs, however the entry spells it.
    listed: list[object] = []  # What its listing depends on.
    further: list[object] = []
    uses_project = False
    try:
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
    where = ascii((key.project, *key.roots))
    cache_key = CacheKey(
        _digest(settings + listed + further), key.principal, where, bool(key.roots)
    )
    return LaunchSpec(
        _digest(settings + launched + further), cache_key, uses_project, bool(entry.command)
    )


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
