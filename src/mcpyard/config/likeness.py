"""When two entries are the same server, and what is left of both when they are merged."""

import hashlib
import os
import re
from contextlib import suppress

import msgspec

from mcpyard.config.home import Home, write_private
from mcpyard.config.model import ServerEntry, ToolOverride

_REMEMBERED = 1000


def identity(entry: ServerEntry) -> str:
    """Credentials count: the same program with another token is another account."""
    headers = {name.lower(): value for name, value in entry.headers.items()}
    url = entry.url and entry.url.rstrip("/")
    launch = (entry.command, entry.args, entry.env, entry.env_file, entry.cwd, entry.builtin)
    spelled = msgspec.json.encode((launch, url, headers), order="sorted")
    return hashlib.sha256(re.sub(rb"\$\{env:", b"${", spelled)).hexdigest()


def offers_more(one: ServerEntry, other: ServerEntry) -> bool:
    """Whether `one` offers a tool that `other` holds back."""
    if one.disabled or other.disabled:
        return not one.disabled
    if one.include_tools is None:
        return other.include_tools is not None or not _closed(other) <= _closed(one)
    offered = set(one.include_tools) - _closed(one)
    allowed = offered if other.include_tools is None else set(other.include_tools)
    return not offered <= allowed - _closed(other)


def _closed(entry: ServerEntry) -> set[str]:
    return {name for name, tool in entry.tools.items() if tool.disabled}


def merged(first: ServerEntry, second: ServerEntry) -> ServerEntry:
    """Whatever either one closes stays closed. Otherwise the first has its way where it speaks."""
    blank = ServerEntry()
    unsaid = [
        name for name in first.__struct_fields__ if getattr(first, name) == getattr(blank, name)
    ]
    entry = msgspec.structs.replace(first, **{name: getattr(second, name) for name in unsaid})
    if first.include_tools is not None and second.include_tools is not None:
        entry.include_tools = [name for name in first.include_tools if name in second.include_tools]
    entry.tools = second.tools | first.tools
    for name in sorted(_closed(second)):
        tool = entry.tools.get(name, ToolOverride())
        entry.tools[name] = msgspec.structs.replace(tool, disabled=True)
    return entry


class Imported:
    """The name that each imported server got, so that it is known again after the user edits it."""

    def __init__(self, home: Home) -> None:
        self._path = home.state / "imported.json"
        self._names: dict[str, str] = {}
        with suppress(OSError, msgspec.DecodeError):
            self._names = msgspec.json.decode(self._path.read_bytes(), type=dict[str, str])

    def match(self, entry: ServerEntry, servers: dict[str, ServerEntry], name: str) -> str | None:
        """The key of the server that stands for this entry, which its own file calls `name`."""
        wanted = identity(entry)
        same = [key for key, server in servers.items() if identity(server) == wanted]
        earlier = self._names.get(wanted)
        if same:
            return name if name in same else same[0]
        return earlier if earlier in servers else None

    def remember(self, entry: ServerEntry, key: str) -> None:
        self.forget(key)
        self._names[identity(entry)] = key

    def forget(self, key: str) -> None:
        self._names = {known: name for known, name in self._names.items() if name != key}

    def save(self) -> None:
        if self._names or os.path.exists(self._path):
            recent = dict(list(self._names.items())[-_REMEMBERED:])
            write_private(self._path, msgspec.json.encode(recent))
