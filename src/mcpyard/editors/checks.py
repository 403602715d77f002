"""Whether the clients' entries would get what they ask of the hub."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from mcpyard.config.clients import CLIENTS, CODEX, ClientApp
from mcpyard.config.dialects import flattened
from mcpyard.config.documents import Document
from mcpyard.config.home import Home
from mcpyard.config.launch import variables_file
from mcpyard.config.load import ClientFile, FoundServer
from mcpyard.config.model import Config
from mcpyard.config.projects import in_project
from mcpyard.editors.entries import own_servers
from mcpyard.editors.matching import reaches
from mcpyard.editors.variables import (
    CLIENT,
    OWN,
    can_pass,
    is_withheld,
    kept_names,
    named_in,
    needed,
)
from mcpyard.wire.errors import ConfigError


class ClientDiagnosis(Struct):
    client: str
    file: str
    entries: list[str] = []  # Those that lead to this hub.
    faults: list[str] = []
    warnings: list[str] = []


def examine_clients(config: Config, home: Home, only: str | None) -> list[ClientDiagnosis]:
    """Each file that leads to this hub, or to the server `only`. Nothing in them is started."""
    findings = []
    for path, client in _files():
        examination = _Examination(path, client, config, home, only)
        try:
            for found in ClientFile(Document.read(path), client).servers(refusing_guards=False):
                if found.runs_connect and _leads_to(found, home):
                    examination.check(found)
        except ConfigError as error:
            examination.finding.warnings.append(error.message)
        if examination.finding.entries or examination.finding.warnings:
            findings.append(examination.finding)
    return findings


def _files() -> Iterator[tuple[Path, ClientApp]]:
    files: dict[Path, ClientApp] = {}
    for client in CLIENTS.values():
        for path in [*client.user_files(), *(Path(n).absolute() for n in client.project_files)]:
            files.setdefault(path, client)
    return ((path, client) for path, client in files.items() if os.path.isfile(path))


def _leads_to(found: FoundServer, home: Home) -> bool:
    if not found.entry:
        return False
    if named := found.entry.env.get("MCPYARD_HOME"):
        return Home.at(named).settings == home.settings
    return not os.environ.get("MCPYARD_HOME")


class _Examination:
    def __init__(
        self, path: Path, client: ClientApp, config: Config, home: Home, only: str | None
    ) -> None:
        self.finding = ClientDiagnosis(client.name, str(path))
        self._client = client
        self._config = config
        self._home = home
        self._only = only
        self._install = f"`mcpyard install {client.name}"
        self._install += f" --file {path}`" if path != client.install_file() else "`"

    def check(self, found: FoundServer) -> None:
        keys = [found.hub_server] if found.hub_server else self._offered_by(found)
        if found.launch.disabled or (self._only and self._only not in keys):
            return
        self.finding.entries.append(found.name)
        self.finding.faults += [f'"{found.name}" {fault}' for fault in self._faults(found)]
        for key in filter(self._config.servers.__contains__, keys):
            if self._only in (None, key):
                self._check_variables(found, key)

    def _offered_by(self, found: FoundServer) -> list[str]:
        folder, config = os.getcwd(), self._config
        hidden = own_servers({**os.environ, **found.launch.env}, folder, config, self._home)
        return list(in_project(config, folder, hidden).enabled)

    def _faults(self, found: FoundServer) -> Iterator[str]:
        entry, key, servers = found.launch, found.hub_server, self._config.servers
        command = os.path.expanduser(entry.command or "")
        if "${" not in command and not shutil.which(command, path=entry.env.get("PATH")):
            yield f"launches {command}, which is not there. Run {self._install}."
        if key is None:
            if CLIENT not in entry.env:
                self.finding.warnings.append(
                    f'"{found.name}" also offers the servers that {self._client.title} has entries '
                    f"for, past its rules. Run {self._install}."
                )
        elif key not in servers and key not in map(self._config.prefix_of, servers):
            yield f'names "{key}", which the hub does not have. Add it, or run install --undo.'
        elif key in servers and servers[key].disabled:
            yield f'names "{key}", which is disabled in the hub.'
        elif key in servers and not reaches(servers[key], found):
            yield f'names "{key}", which is offered only in {", ".join(servers[key].projects)}.'

    def _check_variables(self, found: FoundServer, key: str) -> None:
        client, place = self._client, variables_file(self._home)
        own = found.launch.env.get(OWN, "").split()
        passed, kept = set(named_in(flattened(found.given), client)), kept_names(self._home)
        for name, reference in needed(self._config.servers[key], own).items():
            is_emptied = client is not CODEX and name in passed - {*own, *os.environ}
            if is_emptied and name in kept:
                self.finding.warnings.append(
                    f'"{found.name}" passes on {name} even if it is not set, which hides the value '
                    f"in {place}. Take it out of that entry."
                )
            if name in passed | kept or (reference.has_default and name not in os.environ):
                continue
            need = f'"{found.name}": the server "{key}" uses {name}, which {client.title}'
            if is_withheld(name, client):
                remedy = f"Run {self._install}, or set" if can_pass(name, client) else "Set"
                self.finding.faults.append(f"{need} does not pass on. {remedy} it in {place}.")
            elif not client.in_terminal:
                self.finding.warnings.append(
                    f"{need} has only if a shell that sets it starts it. Set it in {place}."
                )
