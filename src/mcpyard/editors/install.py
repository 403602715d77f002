"""Putting the hub into a client's file, and taking it out again."""

import hashlib
import os
import shutil
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from mcpyard.config.clients import ClientApp
from mcpyard.config.documents import Document, Keys
from mcpyard.config.edit import save
from mcpyard.config.home import Home, write_private
from mcpyard.config.launch import Launch, variables_file
from mcpyard.config.load import ClientFile, FoundServer, hub_subcommand, read_config
from mcpyard.config.model import ServerEntry
from mcpyard.editors.importer import Imported, is_the_hub, offers_more, why_it_cannot_start
from mcpyard.wire.errors import ConfigError

NAME = "mcpyard"

_FOLDER_VARIABLES = ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME")


class InstallReport(Struct, rename="camel", kw_only=True):
    client: str
    file: str
    changed: bool = False
    backup: str | None = None
    duplicates: list[str] = []  # Still in the client, and in the hub too.
    removed: list[str] = []
    kept: dict[str, str] = {}  # Why `replace` left each one.
    not_in_hub: list[str] = []
    restored: list[str] = []
    notes: list[str] = []


class _Undo(Struct):
    original: bytes | None = None  # The whole file, for as long as nobody else has changed it.
    written: str = ""  # The digest of what was last saved.
    displaced: list[tuple[Keys, Any]] = []


def hub_entry(client: ClientApp, home: Home) -> dict[str, Any]:
    script = shutil.which(NAME, path=sysconfig.get_path("scripts"))
    # -P keeps the project, where clients start the command, off Python's import path.
    command, *arguments = [script] if script else [sys.executable, "-P", "-m", NAME]
    # A desktop client starts with a bare PATH, on which the hub would find neither npx nor uvx.
    folders = dict.fromkeys(filter(os.path.isabs, os.get_exec_path()))
    env = {"PATH": os.pathsep.join(folders)}
    if os.environ.get("MCPYARD_HOME"):
        env["MCPYARD_HOME"] = str(home.settings)
    else:
        env |= {name: os.environ[name] for name in _FOLDER_VARIABLES if os.environ.get(name)}
    entry = {"command": os.path.abspath(command), "args": [*arguments, "connect"], "env": env}
    return {"type": "stdio", **entry} if client.states_type else entry


class Installation:
    """One client's file. Use it inside `editing`."""

    def __init__(self, home: Home, client: ClientApp, path: Path) -> None:
        self._home = home
        self._client = client
        self._before = self._document = Document.read_if_there(path)
        self._servers = ClientFile(self._before, client).servers(refusing_guards=False)
        self._report = InstallReport(client=client.name, file=str(path))
        self._undo_file = home.state / "installs" / f"{_digest(os.fsencode(path))[:16]}.json"
        self._undo = _Undo(self._before.raw, _digest(self._before.raw))
        self._is_recorded = False
        self._replaced: list[Keys] = []
        with suppress(OSError, msgspec.DecodeError):
            self._undo = msgspec.json.decode(self._undo_file.read_bytes(), type=_Undo)
            self._is_recorded = True
        if self._undo.written != _digest(self._before.raw):
            self._undo.original = None

    def install(self, *, replace: bool) -> InstallReport:
        self._put_hub()
        servers = self._hubs_servers()
        imported = Imported(self._home)
        for found in self._servers:
            if found.entry and is_the_hub(found.name, found.entry, self._home):
                continue
            key = found.entry and imported.match(found.entry, servers, found.name)
            if not (found.entry and key):
                self._report.not_in_hub.append(found.name)
            elif offers_more(servers[key], found.entry):
                self._report.notes.append(
                    f'The hub offers tools of "{found.name}" that {self._client.title} holds back.'
                )
            if found.entry and key and not found.entry.disabled:
                self._settle(found, key, servers[key], replace=replace)
        self._document = self._document.edited(dict.fromkeys(self._replaced))
        self._warn_of_environment(servers)
        if self._document is not self._before:
            # First, so that no entry is ever gone without a record of it.
            self._undo.written = _digest(self._document.raw)
            write_private(
                self._undo_file, msgspec.json.Encoder(decimal_format="number").encode(self._undo)
            )
        return self._saved()

    def undo(self) -> InstallReport:
        displaced = self._undo.displaced
        self._report.restored = [keys[-1] for keys, _ in displaced]
        if self._is_recorded and self._undo.original is not None:
            self._document = Document(self._before.path, self._undo.original)
        else:
            document = self._document.edited({found.keys: None for found in self._connects()})
            missing = {keys: value for keys, value in displaced if document.get(*keys) is None}
            self._document = document.edited(missing)
            for keys, value in displaced:
                if keys not in missing and document.get(*keys) != value:
                    self._report.restored.remove(keys[-1])
                    self._report.notes.append(
                        f'"{keys[-1]}" has been set up anew, and stays. The old entry is in a '
                        "backup beside the file."
                    )
        report = self._saved()
        if report.changed and not self._document.raw and not self._before.path.is_symlink():
            self._before.path.unlink()  # It was made for the hub.
        self._undo_file.unlink(missing_ok=True)
        return report

    def _saved(self) -> InstallReport:
        backup = save(self._before, self._document)
        self._report.changed = self._document.raw != self._before.raw
        self._report.backup = str(backup) if backup else None
        return self._report

    def _connects(self) -> list[FoundServer]:
        usable = (f for f in self._servers if f.entry and not f.only_in)
        return [f for f in usable if f.entry and hub_subcommand(f.entry) == "connect"]

    def _put_hub(self) -> None:
        wanted = hub_entry(self._client, self._home)
        keys: Keys = (self._client.section, NAME)
        for found in self._connects():
            if found.entry and "connect" in found.entry.args and found.keys[0] == keys[0]:
                self._refresh(found.keys, found.entry, wanted)
                return
        if namesake := next((found for found in self._servers if found.keys == keys), None):
            if not (namesake.entry and is_the_hub(NAME, namesake.entry, self._home)):
                raise ConfigError(
                    f'{self._before.path} has a server "{NAME}" that is not the hub. Rename it.'
                )
            self._remember(keys)
            self._document = self._document.without(keys)
        self._document = self._document.with_value(keys, wanted)

    def _refresh(self, keys: Keys, present: ServerEntry, wanted: dict[str, Any]) -> None:
        """Whatever the user or the client has added to the entry stays."""
        if not self._is_recorded:
            self._undo.original = None  # It has the hub in it.
        options = present.args[present.args.index("connect") + 1 :]
        document = self._document.with_value((*keys, "command"), wanted["command"])
        document = document.with_value((*keys, "args"), wanted["args"] + options)
        if "MCPYARD_HOME" in present.env and "MCPYARD_HOME" not in wanted["env"]:
            document = document.without((*keys, "env", "MCPYARD_HOME"))
        for name, value in wanted["env"].items():
            document = document.with_value((*keys, "env", name), value)
        self._document = document
        if present.disabled:
            self._report.notes.append(f'"{keys[-1]}" is switched off in {self._client.title}.')

    def _hubs_servers(self) -> dict[str, ServerEntry]:
        try:
            path = self._home.config_file
            return read_config(path).servers if os.path.exists(path) else {}
        except ConfigError as error:
            self._report.notes.append(f"The hub cannot use its configuration. {error.message}")
            return {}

    def _settle(self, found: FoundServer, key: str, ours: ServerEntry, *, replace: bool) -> None:
        """An entry goes only if the hub can do all that it did."""
        assert found.entry
        reason = None
        if ours.disabled:
            reason = f'"{key}" is disabled in the hub.'
        elif found.is_partial:
            reason = "It has settings that the hub cannot take over."
        elif offers_more(found.entry, ours) or offers_more(ours, found.entry):
            reason = "The hub has other tools of it switched off."
        elif fault := why_it_cannot_start(key, ours):
            reason = f"The hub cannot start it yet: {fault}"
        if replace and not reason:
            self._remember(found.keys)
            self._replaced.append(found.keys)
            self._report.removed.append(found.name)
            return
        if replace and reason:
            self._report.kept[found.name] = reason
        if not ours.disabled:
            self._report.duplicates.append(found.name)

    def _remember(self, keys: Keys) -> None:
        others = [pair for pair in self._undo.displaced if pair[0] != keys]
        self._undo.displaced = [*others, (keys, self._document.get(*keys))]

    def _warn_of_environment(self, servers: dict[str, ServerEntry]) -> None:
        inherited: set[str] = set()
        for key, entry in servers.items():
            launch = Launch(None, key, entry, os.getcwd(), Home.find())
            with suppress(ConfigError):
                if not entry.disabled:
                    launch.unconfined_target()
                    launch.sandbox()
                    launch.roots()
                    if entry.oauth:
                        entry.oauth.expanded(launch.expand)
            inherited |= launch.inherited
        if names := ", ".join(sorted(inherited - {"HOME", "PATH", "USER"})):
            self._report.notes.append(
                f"Your servers use {names} from this shell, which {self._client.title} may not "
                f"pass on. To be sure, set them in {variables_file(self._home)}."
            )
        if "archive-v0" in Path(sys.prefix).parts:
            self._report.notes.append(
                "This mcpyard lives in uv's cache, which may be emptied. For an entry that lasts, "
                "put it in place with `uv tool install`, and run this again."
            )


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
