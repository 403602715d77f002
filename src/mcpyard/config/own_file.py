"""Changes to the user's own configuration."""

import os
from pathlib import Path
from typing import Any

import msgspec

from mcpyard.config.checking import suggestion
from mcpyard.config.documents import Document
from mcpyard.config.editing import save
from mcpyard.config.following import mark_as_finished
from mcpyard.config.home import Home, write_private
from mcpyard.config.jsonc import Keys
from mcpyard.config.model import ServerEntry
from mcpyard.config.reading import config_in
from mcpyard.config.schema import SCHEMA_FILE
from mcpyard.config.sources import ClientFile, FoundServer
from mcpyard.wire.errors import ConfigError


class UserConfig:
    """Changes gather in `document` until they are saved."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self.path = home.config_file
        self._saved = self.document = Document.read_if_there(self.path)
        if not self.document.data:
            self.document = self.document.with_value(("$schema",), f"./{SCHEMA_FILE.name}")
        if self.document.data.keys() == {"$schema"}:
            self.document = self.document.with_value(("mcpServers",), {})
        self._unchanged = self.document

    def servers(self) -> dict[str, FoundServer]:
        """Broken ones too, so that they can be removed."""
        return {
            found.name: found for found in ClientFile(self.document).servers(refusing_guards=False)
        }

    def put(self, name: str, entry: ServerEntry) -> None:
        present = self.servers().get(name)
        keys: Keys = present.keys if present else (*ClientFile(self.document).sections[0], name)
        self.document = self.document.with_value(keys, as_written(entry))

    def remove(self, name: str) -> None:
        servers = self.servers()
        if name not in servers:
            raise ConfigError(f'{self.path} has no server "{name}".{suggestion(name, servers)}')
        self.document = self.document.without(servers[name].keys)

    def check(self) -> None:
        """Raises ConfigError if a hub would refuse the file as it now stands."""
        config_in(self.document)

    def save(self, *, private: bool) -> Path | None:
        """Returns the backup, if there is one."""
        if self.document is self._unchanged:
            return None
        backup = save(self._saved, self.document, private=private)
        mark_as_finished(self._home)
        beside, schema = self.path.with_name(SCHEMA_FILE.name), SCHEMA_FILE.read_bytes()
        if not os.path.exists(beside) or beside.read_bytes() != schema:
            write_private(beside, schema)
        return backup


def as_written(entry: ServerEntry) -> dict[str, Any]:
    blank = msgspec.structs.asdict(ServerEntry())
    # Fields are left out only if they are the default itself, not merely equal to it.
    usual = {name: value for name, value in blank.items() if getattr(entry, name) == value}
    fields: dict[str, Any] = msgspec.to_builtins(msgspec.structs.replace(entry, **usual))
    return {k: int(v) if isinstance(v, float) and v.is_integer() else v for k, v in fields.items()}
