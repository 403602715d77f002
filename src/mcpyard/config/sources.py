"""The servers that one file holds, whichever client's file it is."""

import os
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from msgspec import Struct

from mcpyard.config import clients
from mcpyard.config.checking import keys_of, refuse_guards, suggestion
from mcpyard.config.clients import ClientApp
from mcpyard.config.dialects import Translation
from mcpyard.config.documents import Document
from mcpyard.config.jsonc import Keys
from mcpyard.config.model import ServerEntry, Settings
from mcpyard.wire.errors import ConfigError

_SECTIONS = (
    ("mcpServers",),
    ("servers",),
    ("context_servers",),
    ("mcp_servers",),
    ("mcp", "servers"),
)
COMMENT_MARKS = ("//", "_", "$")
_HUB_COMMAND = re.compile(
    r"""(?:^|[\s/\\"'])mcpyard(?:\.exe|[@=\[]\S*)?["']?\s+(connect|serve)\b"""
)
# The options of `serve` whose next word is not a file to serve.
_TAKE_VALUES = (
    "--bundle",
    "--host",
    "--port",
    "--allow-host",
    "--tls-cert",
    "--tls-key",
    "--advertise",
)


class FoundServer(Struct):
    """One server as a file has it. Either `entry` or `fault` is set."""

    name: str
    keys: Keys  # Where in the file it stands.
    entry: ServerEntry | None = None
    fault: ConfigError | None = None  # Its text continues a sentence that names the server.
    notes: list[str] = []
    is_partial: bool = False
    only_in: Path | None = None  # The project to which a user's file limits it.


class ClientFile:
    def __init__(self, document: Document, client: ClientApp | None = None) -> None:
        self.document = document
        self.client = client or clients.client_of_file(document)
        self.sections: list[Keys] = [k for k in _SECTIONS if document.get(*k) is not None]
        if not self.sections and _is_bare_map(document.data):
            self.sections = [()]
        elif not (self.sections or self.client) and _is_settings_alone(document.data):
            self.sections = [_SECTIONS[0]]

    def servers(self, *, refusing_guards: bool = True) -> list[FoundServer]:
        """Raises ConfigError for a fault of the whole file."""
        path = self.document.path
        # To VS Code and Codex, a "sandbox" up here is not one that encloses every server.
        is_exempt = self.client in (clients.VSCODE, clients.CODEX)
        guards = [] if is_exempt else ["sandbox"]
        try:
            if refusing_guards and self.sections != [()]:
                refuse_guards(self.document.data, *guards)
                refuse_guards({"sandbox": self.document.get("tools", "sandbox")}, *guards)
        except ConfigError as error:
            raise ConfigError(f"{path}{error.message}") from None
        if not self.sections and not self.client:
            raise self._no_map("mcpServers")
        project = clients.project_of(path)
        found = [f for section in self.sections for f in self._read(section, project)]
        for folder in self._projects():
            for server in self._read(("projects", folder, "mcpServers"), Path(folder)):
                server.only_in = Path(folder)
                found.append(server)
        self._switch_off(found, project)
        return found

    def _no_map(self, key: str) -> ConfigError:
        state = "" if self.document.text.strip() else " is empty"
        strays = [name for name in self.document.data if name != key and suggestion(name, [key])]
        if strays and not self.sections:
            return ConfigError(f'{self.document.path}: write "{key}" for "{strays[0]}".')
        return ConfigError(
            f'{self.document.path}{state}: "{key}" must be an object that maps names to servers, '
            f'as in {{"{key}": {{"git": {{"command": "uvx", "args": ["mcp-server-git"]}}}}}}.'
        )

    def _projects(self) -> list[str]:
        projects = self.document.get("projects") if self.client is clients.CLAUDE_CODE else None
        return list(projects) if isinstance(projects, dict) else []

    def _read(self, section: Keys, project: Path | None) -> Iterator[FoundServer]:
        given = self.document.get(*section) or {}
        if isinstance(given, dict):
            pairs = list(given.items())
        elif isinstance(given, list) and all(isinstance(_name_in(item), str) for item in given):
            pairs = [(_name_in(item), item) for item in given]
        else:
            raise self._no_map(section[-1])
        for key, value in pairs:
            if key.startswith(COMMENT_MARKS) and isinstance(value, str):
                continue  # How people write a comment where JSON allows none.
            found = FoundServer(key.encode(errors="backslashreplace").decode(), (*section, key))
            try:
                if not key.strip():
                    raise ConfigError(" needs a name.")
                taken = Translation(value, self.client, project)
                found.entry, found.notes = taken.entry, taken.notes
                found.is_partial = taken.is_partial
            except ConfigError as error:
                found.fault = error
            yield found

    def _switch_off(self, found: list[FoundServer], project: Path | None) -> None:
        """Some clients keep the switch outside the entry, or outside the file."""
        get = self.document.get
        off = _names(get("disabledMcpServers"), get("mcp", "excluded"), get("excludeMCPServers"))
        off |= self._switched_off_elsewhere(project) if found else set()
        allowed = get("mcp", "allowed") or get("allowMCPServers")
        off_in = {f: _names(get("projects", f, "disabledMcpServers")) for f in self._projects()}
        for server in found:
            if not server.entry:
                continue
            name = server.name.strip().lower()
            folders = [folder for folder, names in off_in.items() if name in names]
            if name in off or (allowed and name not in _names(allowed)):
                server.entry.disabled = True
            elif server.only_in:
                server.entry.disabled |= server.keys[1] in folders
            elif folders:
                server.is_partial = True
                server.notes.append(
                    f"It is switched off in {', '.join(folders)}, but the hub offers it everywhere."
                )

    def _switched_off_elsewhere(self, project: Path | None) -> set[str]:
        if self.client is clients.GEMINI:
            switches = Document.read_if_there(
                self.document.path.with_name("mcp-server-enablement.json")
            )
            return _names([n for n in switches.data if switches.get(n, "enabled") is False])
        if self.client is not clients.CLAUDE_CODE or not project:
            return set()
        key = "disabledMcpjsonServers"
        settings = [project / ".claude" / f"settings{kind}.json" for kind in ("", ".local")]
        users = map(Document.read_if_there, clients.CLAUDE_CODE.user_files())
        return _names(
            *(Document.read_if_there(path).get(key) for path in settings),
            *(user.get("projects", str(project), key) for user in users),
        )


def _names(*lists: Any) -> set[str]:
    given = ([names] if isinstance(names, str) else names for names in lists)
    return {str(n).strip().lower() for names in given if isinstance(names, list) for n in names}


def _name_in(item: Any) -> Any:
    return item.get("name") or item.get("id") if isinstance(item, dict) else None


def _is_bare_map(data: dict[str, Any]) -> bool:
    """Plugins and READMEs leave out the key above the servers."""
    launches = ("command", "url", "serverUrl", "httpUrl")
    return bool(data) and all(
        isinstance(entry, dict) and not entry.keys().isdisjoint(launches) for entry in data.values()
    )


def _is_settings_alone(data: dict[str, Any]) -> bool:
    """A hub may have only agents, or take all its servers from the registry."""
    keys = {key for key in data if not key.startswith(COMMENT_MARKS)}
    return bool(keys) and keys <= keys_of(Settings).keys()


def hub_subcommand(entry: ServerEntry) -> str | None:
    """Whether the entry runs `mcpyard connect` or `mcpyard serve`, directly or through a shell."""
    match = _HUB_COMMAND.search(" ".join([entry.command or "", *entry.args]))
    return match[1] if match else None


def leads_back(entry: ServerEntry, path: Path) -> bool:
    """Whether a hub that serves this file would, by this entry, be a server of its own."""
    subcommand = hub_subcommand(entry)
    if subcommand == "serve" and "serve" in entry.args:
        words = pairwise(entry.args[entry.args.index("serve") :])
        files = [w for before, w in words if not (w.startswith("-") or before in _TAKE_VALUES)]
        meant = (os.path.realpath(os.path.expanduser(os.path.expandvars(file))) for file in files)
        return not files or os.path.realpath(path) in meant
    return subcommand == "connect"
