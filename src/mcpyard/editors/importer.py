"""Gathering the servers of other clients' files into the user's own, each only once."""

import hashlib
import itertools
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from mcpyard.config.clients import CLIENTS, ClientApp
from mcpyard.config.documents import Document
from mcpyard.config.edit import UserConfig
from mcpyard.config.home import Home, write_private
from mcpyard.config.launch import Launch
from mcpyard.config.load import ClientFile, FoundServer, config_in, hub_subcommand
from mcpyard.config.model import Config, ServerEntry, ToolOverride, default_prefix
from mcpyard.config.running import DEFAULT_PORT, running_hub
from mcpyard.transport.dial import Command
from mcpyard.transport.system import child_environment, locate
from mcpyard.wire.errors import ConfigError, ConnectionFailed

_REMEMBERED = 1000
_LOCAL_HUB = re.compile(
    r"https?://(?:localhost|127\.0\.0\.1|\[::1\]|0\.0\.0\.0):(\d+)/(?:mcp|sse)\b"
)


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


class ImportOutcome(Struct, omit_defaults=True):
    """What became of one entry. It holds no value from the entry, since any may be a secret."""

    name: str
    status: Literal["added", "merged", "present", "skipped"]
    key: str | None = None  # Its name in the user's own file.
    reason: str | None = None
    notes: list[str] = []


class FileReport(Struct, omit_defaults=True):
    file: str
    client: str | None = None
    servers: list[ImportOutcome] = []
    error: str | None = None


def users_files() -> list[tuple[Path, ClientApp]]:
    """Never a project's, since a cloned repository's commands are not to be trusted."""
    files: dict[str, tuple[Path, ClientApp]] = {}
    for client in CLIENTS.values():
        for path in client.user_files():
            files.setdefault(os.path.realpath(path), (path, client))
    return list(files.values())


def is_the_hub(name: str, entry: ServerEntry, home: Home) -> bool:
    if hub_subcommand(entry):
        return True
    ports = _LOCAL_HUB.findall(" ".join([entry.url or "", *entry.args]))
    if not ports or name == "mcpyard" or str(DEFAULT_PORT) in ports:
        return bool(ports)
    hub = running_hub(home)
    return hub is not None and hub.origin.rpartition(":")[2] in ports


def why_it_cannot_start(key: str, entry: ServerEntry) -> str | None:
    """As far as that can be told without starting it."""
    try:
        launch = Launch(None, key, entry, os.getcwd(), Home.find())
        if not entry.builtin:
            launch.target()
        if entry.oauth:
            entry.oauth.expanded(launch.expand)
    except ConfigError as error:
        return error.message.removeprefix(f'server "{key}", ')
    return None


def why_it_cannot_start_here(key: str, entry: ServerEntry) -> str | None:
    """The program too is looked for, as a hub that starts from this shell would."""
    if (fault := why_it_cannot_start(key, entry)) or not entry.command:
        return fault
    place = Launch(None, key, entry, os.getcwd(), Home.find()).unconfined_target().place
    assert isinstance(place, Command)
    try:
        locate(place.argv[0], child_environment(place.env), place.cwd)
    except ConnectionFailed as error:
        return error.message
    return None


class Importer:
    """Entries that are already in the user's file are never changed."""

    def __init__(self, home: Home) -> None:
        self.own = UserConfig(home)
        self.reports: list[FileReport] = []
        self._home = home
        self._config: Config = config_in(self.own.document)
        self._taken = set(self.own.servers())
        self._imported = Imported(home)
        self._new: set[str] = set()

    def take(self, path: Path, client: ClientApp | None) -> None:
        """Raises ConfigError if the file as a whole cannot be read."""
        source = ClientFile(Document.read(path), client)
        client, servers = source.client, source.servers()
        outcomes = [self._take(found, client) for found in servers]
        self.reports.append(FileReport(str(path), client.name if client else None, outcomes))

    def _take(self, found: FoundServer, client: ClientApp | None) -> ImportOutcome:
        name, entry, servers = found.name, found.entry, self._config.servers
        if not entry:
            return ImportOutcome(name, "skipped", reason=_sentence(str(found.fault)))
        if is_the_hub(name, entry, self._home):
            return ImportOutcome(name, "skipped", reason="It is mcpyard itself.")
        key = self._imported.match(entry, servers, name)
        if key and key not in self._new:
            wider = "The hub offers tools of it that this entry holds back."
            return ImportOutcome(
                name, "present", key, notes=[wider] * offers_more(servers[key], entry)
            )
        notes = list(found.notes)
        if key:
            if offers_more(entry, servers[key]) or offers_more(servers[key], entry):
                notes.append("The two differ in what is switched off. What either has off is off.")
            servers[key] = merged(servers[key], entry)
            self.own.put(key, servers[key])
            return ImportOutcome(name, "merged", key, notes=notes)
        key = self._free_name(found, client)
        if entry.prefix and entry.prefix in {self._config.prefix_of(other) for other in servers}:
            notes.append(f'Its prefix "{entry.prefix}" is taken, so it goes by its name.')
            entry.prefix = None
        servers[key] = entry
        self._new.add(key)
        self._imported.remember(entry, key)
        self.own.put(key, entry)
        return ImportOutcome(name, "added", key, notes=notes + _cautions(found, entry, key))

    def _free_name(self, found: FoundServer, client: ClientApp | None) -> str:
        prefixes = {self._config.prefix_of(key) for key in self._config.servers}
        origin = found.only_in.name if found.only_in else client and client.name
        numbered = (f"{found.name}-{number}" for number in itertools.count(2))
        names = itertools.chain([found.name], [f"{found.name}-{origin}"] * bool(origin), numbered)
        taken = self._taken | self._new
        return next(n for n in names if n not in taken and default_prefix(n) not in prefixes)

    def save(self) -> Path | None:
        """Returns the backup, if there is one."""
        self.own.check()
        backup = self.own.save(private=True)
        self._imported.save()
        return backup


def _sentence(predicate: str) -> str:
    if predicate.startswith(" "):
        return f"It{predicate}"
    text = predicate[2:]
    return text[0].upper() + text[1:]


def _cautions(found: FoundServer, entry: ServerEntry, key: str) -> list[str]:
    if entry.disabled:
        return ["It is switched off, and stays so."]
    notes = []
    if found.only_in:
        notes.append(f"It was limited to {found.only_in}. The hub offers it in every project.")
    if fault := why_it_cannot_start(key, entry):
        notes.append(f"It cannot start yet: {fault}")
    if not entry.cwd and any(
        w.startswith(("./", "../")) for w in [entry.command or "", *entry.args]
    ):
        notes.append(
            'Its relative paths start from whichever project is open. Set "cwd" to fix one.'
        )
    return notes
