"""Reading a configuration file, ours or any client's, with errors that name the place."""

import os
import re
from collections.abc import Iterator
from difflib import get_close_matches
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from mcpyard.config import clients
from mcpyard.config.clients import ClientApp
from mcpyard.config.dialects import Translation, Unsupported
from mcpyard.config.documents import Document, Keys
from mcpyard.config.model import (
    COMMENT_MARKS,
    Config,
    ServerEntry,
    Settings,
    checked,
    keys_of,
    plain_spelling,
    refuse_guards,
    suggestion,
    unused,
)
from mcpyard.wire.errors import ConfigError

_SECTIONS = (
    ("mcpServers",),
    ("servers",),
    ("context_servers",),
    ("mcp_servers",),
    ("mcp", "servers"),
)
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
# In another client's file they mean something else.
_ALSO_THEIRS = ("agents", "auth", "models", "middleware")
_GUARDS = ("policy", "ratelimits", "middleware")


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


def read_config(path: Path) -> Config:
    """The file may be ours or any known client's."""
    return config_in(Document.read(path))


def config_in(document: Document) -> Config:
    source = ClientFile(document)
    config = Config(servers={}, path=document.path)
    # In Claude Code, a project's server takes the place of the user's of the same name.
    for found in source.servers():
        if found.only_in and found.only_in != Path.cwd():
            _warn(config, found, f" is left out: it belongs to the project {found.only_in}.")
        else:
            _admit(config, found, is_foreign=source.client is not None)
    if source.sections != [()]:
        config.settings = _settings(source, config.warnings)
    _check_prefixes(config)
    for key, entry in config.enabled.items():
        if entry.sampling_model not in (None, *config.settings.models):
            raise ConfigError(
                f'{config.path}: server "{key}", key "samplingModel": "models" has no such entry.'
            )
    return config


def _about(config: Config, found: FoundServer, predicate: str) -> str:
    return f'{config.path}: server "{found.name}"{predicate}'


def _warn(config: Config, found: FoundServer, predicate: str) -> None:
    config.warnings.append(_about(config, found, predicate))


def _admit(config: Config, found: FoundServer, *, is_foreign: bool) -> None:
    assert config.path
    if isinstance(found.fault, Unsupported) and is_foreign:
        _warn(config, found, f"{found.fault.message} It is left out.")
    elif found.fault or not found.entry:
        raise ConfigError(_about(config, found, str(found.fault)))
    elif leads_back(found.entry, config.path):
        _warn(config, found, " is left out: it is mcpyard itself.")
    elif found.name in config.servers and not found.only_in:
        raise ConfigError(_about(config, found, " is given twice. Rename or remove one."))
    else:
        config.servers[found.name] = found.entry
        for note in found.notes:
            _warn(config, found, f": {note}")


def _settings(source: ClientFile, warnings: list[str]) -> Settings:
    path, known = source.document.path, keys_of(Settings)
    spellings = {plain_spelling(key): key for key in known}
    expected = {"inputs", "sandbox", *(section[0] for section in source.sections)}
    fields = {}
    for key, value in source.document.data.items():
        ours = spellings.get(plain_spelling(key))
        if source.client and ours in _ALSO_THEIRS:
            continue
        if ours in fields:
            raise ConfigError(f'{path}, key "{key}": it is given twice. Keep one.')
        if not (ours or source.client) and get_close_matches(key.lower(), _GUARDS, 1, 0.7):
            raise ConfigError(f"{path}: {unused(key, known)} A guard is never passed over.")
        if ours and value is not None:
            try:
                fields[ours] = checked(value, known[ours], key)
            except ConfigError as error:
                raise ConfigError(f"{path}{error.message}") from None
        elif not (ours or source.client or key in expected or key.startswith(COMMENT_MARKS)):
            warnings.append(f"{path}: {unused(key, [*known, 'mcpServers'])}")
    try:
        return msgspec.convert(fields, Settings)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path}: {str(error).rstrip('.')}.") from None


def _check_prefixes(config: Config) -> None:
    """Servers of different projects never meet, and a project's own goes before a general one."""
    owners: dict[tuple[str, str], str] = {}
    for key, entry in config.enabled.items():
        prefix = config.prefix_of(key)
        for project in [os.path.normpath(path) for path in entry.projects] or [""]:
            if prefix and (other := owners.setdefault((prefix, project), key)) != key:
                raise ConfigError(
                    f'{config.path}: servers "{other}" and "{key}" would both have the prefix '
                    f'"{prefix}". Give one of them another "prefix".'
                )
