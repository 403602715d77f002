"""What joins a hub besides its file: servers enabled from the registry, and stored bundles."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import replace

from mcpyard.auth.oauth.encryption import Cipher
from mcpyard.config.model import BundleEntry, ServerEntry
from mcpyard.store.changes import announce
from mcpyard.store.database import StoreError, cipher_of
from mcpyard.store.tables.registry import additions

ADDITIONS = "additions"  # The topic of changes.


class Release(Struct, frozen=True):
    """One version of a registry entry."""

    name: str
    version: str

    def __str__(self) -> str:
        return f"{self.name}@{self.version}"


class EnabledServer(Struct):
    release: Release
    via: str
    # As it was approved. No later change to the registry reaches it. None if it is encrypted with
    # another key than this hub's.
    entry: ServerEntry | None = None
    shown: str = ""  # The command or URL, without secrets.
    is_for_bundle: bool = False  # Then it leaves with the last bundle that needs it.
    encrypted: bytes | None = None  # `entry` and `shown`, if they hold an administrator's values.

    def encrypt(self, key: str, cipher: Cipher) -> None:
        text = msgspec.json.encode([self.entry, self.shown]).decode()
        self.encrypted = cipher.encrypt(text, f"enabled {key}".encode())

    def decrypt(self, key: str, cipher: Cipher) -> None:
        if self.encrypted and (text := cipher.decrypt(self.encrypted, f"enabled {key}".encode())):
            self.entry, self.shown = msgspec.json.decode(text, type=tuple[ServerEntry, str])


class StoredBundle(Struct):
    entry: BundleEntry
    release: Release | None = None
    servers: list[str] = []  # The keys that a published bundle's patterns mean.


class Additions(Struct):
    servers: dict[str, EnabledServer] = {}
    bundles: dict[str, StoredBundle] = {}

    def withdraw(self, release: Release) -> list[str]:
        """Removes what was enabled from the release, and returns the keys."""
        servers = [key for key, server in self.servers.items() if server.release == release]
        bundles = [key for key, bundle in self.bundles.items() if bundle.release == release]
        for key in servers:
            del self.servers[key]
        for key in bundles:
            del self.bundles[key]
        return [*bundles, *servers, *self.drop_unneeded()]

    def drop_unneeded(self) -> list[str]:
        needed = {key for bundle in self.bundles.values() for key in bundle.servers}
        keys = [k for k, server in self.servers.items() if server.is_for_bundle and k not in needed]
        for key in keys:
            del self.servers[key]
        return keys


def read_additions(connection: sa.Connection) -> Additions:
    found = Additions()
    for kind, key, body in connection.execute(additions.select().order_by(additions.c.key)):
        try:
            if kind == "servers":
                found.servers[key] = msgspec.json.decode(body, type=EnabledServer)
                found.servers[key].decrypt(key, cipher_of(connection))
            else:
                found.bundles[key] = msgspec.json.decode(body, type=StoredBundle)
        except msgspec.DecodeError as error:
            raise StoreError(f'The database\'s record of "{key}" is damaged: {error}.') from None
    return found


@contextmanager
def changing_additions(connection: sa.Connection) -> Iterator[Additions]:
    """Saves what the block changes. The transaction must have called `begin_writing`."""
    found = read_additions(connection)
    before = _rows(found)
    yield found
    after = _rows(found)
    for kind, key, _ in before - after:
        connection.execute(additions.delete().filter_by(kind=kind, key=key))
    for kind, key, body in after - before:
        connection.execute(additions.insert().values(kind=kind, key=key, body=body))
    if before != after:
        announce(connection, ADDITIONS)


def _rows(found: Additions) -> set[tuple[str, str, bytes]]:
    servers = {
        key: replace(server, entry=None, shown="") if server.encrypted else server
        for key, server in found.servers.items()
    }
    return {
        (kind, key, msgspec.json.encode(value))
        for kind, values in (("servers", servers), ("bundles", found.bundles))
        for key, value in values.items()
    }
