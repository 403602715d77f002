"""The entries that a client has now, and which of the hub's servers each stands for."""

from collections.abc import Mapping
from pathlib import Path

from mcpyard.config.clients import CLIENTS
from mcpyard.config.documents import Document
from mcpyard.config.home import Home
from mcpyard.config.load import ClientFile
from mcpyard.config.model import Config
from mcpyard.editors.importer import Imported
from mcpyard.wire.errors import ConfigError


def own_servers(
    variables: Mapping[str, str], folder: str, config: Config, home: Home
) -> frozenset[str]:
    """The keys for which the client has an entry of its own, so that its rules apply to them."""
    name, file = variables.get("MCPYARD_CLIENT"), variables.get("MCPYARD_CLIENT_FILE")
    if not (name and file):
        return frozenset()
    if name not in CLIENTS:
        raise ConfigError(f'MCPYARD_CLIENT is "{name}", which is unknown. Run `mcpyard install`.')
    source, imported = ClientFile(Document.read_if_there(Path(file)), CLIENTS[name]), Imported(home)
    keys: set[str | None] = set()
    for found in source.servers(refusing_guards=False):
        if found.only_in in (None, Path(folder)):
            keys.add(found.name)
            keys.add(imported.match(found.entry, config.servers, "") if found.entry else None)
    return frozenset(key for key in config.servers if key in keys)
