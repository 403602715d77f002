"""Which callers share a catalogue, and which share a process."""

import hashlib
import os
import re
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec
from msgspec import Struct

from mcpyard.config.model import ServerEntry
from mcpyard.core.call import Caller, Roots, Window
from mcpyard.core.questions import supports
from mcpyard.transport.system import LINEAGE
from mcpyard.version import VERSION
from mcpyard.wire.fields import Fields, encode
from mcpyard.wire.methods import TASKS_EXTENSION

INFO = {"name": "mcpyard", "version": VERSION}
RELAYED: Fields = {"sampling": {"tools": {}}, "elicitation": {"form": {}, "url": {}}}

_MAX_INTRODUCTION_BYTES = 16 * 1024
_OF_THE_SHELL = ("_", "SHLVL", "OLDPWD", LINEAGE)  # They change between two commands.
# Variables that differ from one terminal or session to the next, and say nothing of any tool.
_VOLATILE = re.compile(
    r"""SESSION|SOCK|TTY|DISPLAY|MULTISHELL|TRACE|(PID|PWD|PORT|_ID)$
    |^(_|PATH$|SHLVL|LINES$|COLUMNS$|STY$|XAUTHORITY|JOURNAL_STREAM|WINDOW|TERM|TMUX|SSH_|XDG_|DBUS_
      |GNOME_|KONSOLE_|ITERM_|KITTY_|WEZTERM_|ALACRITTY_|ZELLIJ|DIRENV_|VSCODE_|CLAUDE_|MCPYARD_)""",
    re.VERBOSE,
)


class Traits(Struct, frozen=True):
    """How a client describes itself. The default is one that can do nothing but call."""

    name: str = ""
    info: bytes = encode(INFO)
    capabilities: bytes = b"{}"
    window: str = ""  # Equal only where the variables are.

    @property
    def as_told(self) -> "Traits":
        """What a server learns of them. Only a window goes by its own name, and not the hub's."""
        return self if self.window else Traits(capabilities=self.capabilities)


CAPABLE = Traits(capabilities=msgspec.json.encode(RELAYED, order="sorted"))


class WorkspaceKey(Struct, frozen=True):
    """Clients with the same one see the same catalogue."""

    principal: str
    project: str
    roots: Roots | None = None  # None if the client has none to give.
    traits: Traits = Traits()
    is_from_roots: bool = False  # The project is the client's first root.
    seat: int = 0  # Set if it holds one client's own processes.


class InstanceKey(Struct, frozen=True):
    """Names one process of a server, or one session with it."""

    server: str
    principal: str
    project: str = ""
    roots: tuple[str, ...] | None = None
    traits: Traits | None = None  # Set if it only lists the server, for all such clients.
    seat: int = 0  # Set if it is one client's own.


def is_per_client(entry: ServerEntry) -> bool:
    return entry.isolation == "client" and not (entry.shared or entry.builtin)


def instance_key(
    server: str, entry: ServerEntry, user: WorkspaceKey, hub: WorkspaceKey, seat: int = 0
) -> InstanceKey:
    """Callers for whom this is equal share a process or a session. No others do."""
    if entry.shared:
        return InstanceKey(server, hub.principal, hub.project)
    is_fixed = entry.roots or entry.builtin or user.roots is None
    uris = None if is_fixed else tuple(uri for uri, _ in user.roots or ())
    if not is_per_client(entry):
        return InstanceKey(server, user.principal, user.project, uris or None)
    if seat:
        return InstanceKey(server, user.principal, seat=seat)
    return InstanceKey(server, user.principal, user.project, uris, user.traits.as_told)


def workspace_key(caller: Caller, roots: Roots | None, default_project: str) -> WorkspaceKey:
    """`roots` are the client's, where they are known."""
    identity, traits = caller.identity, traits_of(caller)
    if not identity.local:
        return WorkspaceKey(identity.principal, default_project, None, traits)
    if roots is None and supports(caller, "roots"):
        # Nearly every editor names its folder, and no guess could give a server less.
        roots = ((Path(identity.project).as_uri(), None),) if identity.project else ()
    if identity.project is None and roots and (folder := _folder_of(roots[0][0])):
        return WorkspaceKey(identity.principal, folder, roots, traits, is_from_roots=True)
    return WorkspaceKey(identity.principal, identity.project or default_project, roots, traits)


def is_a_project(folder: str) -> bool:
    """Rather than where programs start when nobody chooses."""
    return folder not in (os.path.expanduser("~"), os.sep)


def _folder_of(uri: str) -> str | None:
    if not uri.startswith("file:///"):
        return None
    path = unquote(urlsplit(uri).path, errors="surrogateescape")
    path = os.path.normpath(path.lstrip("/") if os.name == "nt" else path)
    return path if os.path.isdir(path) else None


def traits_of(caller: Caller) -> Traits:
    declared = encode((caller.info, caller.capabilities))
    parse = _traits if len(declared) <= _MAX_INTRODUCTION_BYTES else _traits.__wrapped__
    window = caller.client and caller.client.window
    if not (caller.client and window):
        return parse(declared, "")
    if window.lingers:
        given = sorted(item for item in window.variables.items() if item[0] not in _OF_THE_SHELL)
        return parse(declared, digest([window.server, given]))
    return parse(declared, caller.client.id)


@lru_cache(256)
def _traits(declared: bytes, window: str) -> Traits:
    info, capabilities = msgspec.json.decode(declared)
    told: dict[str, Any] = {k: v for k, v in capabilities.items() if k not in ("roots", "tasks")}
    if isinstance(extensions := told.pop("extensions", None), dict):
        extensions.pop(TASKS_EXTENSION, None)  # The hub follows tasks for whoever cannot.
        told |= {"extensions": extensions} if extensions else {}
    name = str(info.get("name", ""))[:200] if info else ""
    own = encode(info if info and window else INFO)
    return Traits(name, own, msgspec.json.encode(told, order="sorted"), window)


def stable_variables(window: Window, project: str) -> list[tuple[str, str]]:
    """Those that could change what a server offers."""
    return sorted(
        (name, value)
        for name, value in window.variables.items()
        if name in window.own_variables or not (_VOLATILE.search(name.upper()) or value == project)
    )


def digest(settings: list[object]) -> str:
    # `ascii`, because a path or a variable may hold bytes that are no text.
    return hashlib.sha256(ascii(settings).encode()).hexdigest()
