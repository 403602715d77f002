"""Each principal's logins to remote servers, encrypted, and the lock that guards a renewal."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

import sqlalchemy as sa
from msgspec import Struct

from mcpyard.auth.oauth.options import LOCK_SECONDS, UnreadableLogin
from mcpyard.store.changes import announce
from mcpyard.store.database import Database, StoreError
from mcpyard.store.encryption import KEY_VARIABLE, Cipher
from mcpyard.store.tables import begin_writing, credentials

LOGINS = "logins"  # Announced when someone logs in or out, and not when a token is renewed.

_POLL_SECONDS = 0.1
_INSIST_SECONDS = LOCK_SECONDS - 10  # The rest of the lease allows for clocks that differ.


class CredentialRow(Struct):
    """In the order of the table's columns."""

    principal: str
    server: str
    address: str
    encrypted: bytes
    logged_in_at: int | None
    locked_at: int | None

    def decrypted(self, cipher: Cipher) -> str | None:
        return cipher.decrypt(self.encrypted, _place(self.principal, self.server, self.address))


def _place(principal: str, server: str, address: str) -> bytes:
    return ascii((principal, server, address)).encode()


def read_rows(connection: sa.Connection, **wanted: str) -> list[CredentialRow]:
    rows = credentials.select().filter_by(**wanted).order_by(*credentials.primary_key)
    return [CredentialRow(*row) for row in connection.execute(rows)]


def login_times(connection: sa.Connection) -> set[tuple[str, str, int | None]]:
    column = credentials.c
    rows = connection.execute(sa.select(column.principal, column.server, column.logged_in_at))
    return {(principal, server, at) for principal, server, at in rows}


def forget_principal(connection: sa.Connection, principal: str, **wanted: str) -> int:
    """How many logins there were. The transaction must have called `begin_writing`."""
    count = connection.execute(
        credentials.delete().filter_by(principal=principal, **wanted)
    ).rowcount
    if count:
        announce(connection, LOGINS)
    return count


class Credentials:
    """The OAuth client's `Storage`, for one principal and server.

    What is saved `by_hand` is a new login, which hubs are told of.
    """

    def __init__(
        self, database: Database, principal: str, server: str, *, by_hand: bool = False
    ) -> None:
        self._database = database
        self._cipher = database.cipher
        self._whose = {"principal": principal, "server": server}
        self._by_hand = by_hand
        self._held: int | None = None
        self._retry_until = 0.0

    async def load(self, key: str) -> str | None:
        rows = await self._database.read(lambda c: read_rows(c, address=key, **self._whose))
        text = rows[0].decrypted(self._cipher) if rows else None
        if rows and text is None:
            raise UnreadableLogin(self._unreadable())
        return text

    def _unreadable(self) -> str:
        source = self._cipher.source
        fault = f"was not encrypted with the key in {source}"
        if not self._cipher.has_key:
            fault = f"is encrypted, and there is no key in {source}"
        where = "on every hub that shares this database" if self._database.is_shared else "here"
        return f"Its login {fault}. Set {KEY_VARIABLE} {where} to the key that encrypted it."

    async def save(self, key: str, text: str) -> None:
        encrypted = self._cipher.encrypt(text, _place(address=key, **self._whose))
        held = self._held

        def write(connection: sa.Connection) -> None:
            now = begin_writing(connection)
            values = {"encrypted": encrypted} | ({"logged_in_at": now} if self._by_hand else {})
            if held and not self._by_hand:
                # A login that was ended or replaced meanwhile must not come back.
                connection.execute(self._update(key).filter_by(locked_at=held).values(values))
            elif not connection.execute(self._update(key).values(values)).rowcount:
                connection.execute(
                    credentials.insert().values(address=key, **self._whose, **values)
                )
            if self._by_hand:
                announce(connection, LOGINS)

        def write_and_release(connection: sa.Connection) -> None:
            write(connection)
            connection.execute(self._release(key, held))

        try:
            await (self._retry if held else self._database.run)(write)
        except StoreError:
            if held and not self._by_hand:  # The refresh token that is stored has been spent.
                self._held = None
                self._database.run_eventually(write_and_release)
            raise

    async def _retry(self, work: Callable[[sa.Connection], object]) -> None:
        """Until a renewal is written and its lock let go, other hubs have no token to use."""
        while time.monotonic() < self._retry_until:
            with suppress(StoreError):
                await self._database.run(work)
                return
            await asyncio.sleep(_POLL_SECONDS)
        await self._database.run(work)

    @asynccontextmanager
    async def lock(self, key: str) -> AsyncIterator[None]:
        """A lease, so that a hub which dies in a renewal holds up the others only for a while."""
        while not await self._database.run(partial(self._try_lock, key)):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        self._retry_until = time.monotonic() + _INSIST_SECONDS
        try:
            yield
        finally:
            held, self._held = self._held, None
            if held:
                release = self._release(key, held)
                with suppress(StoreError):  # Then the lease runs out.
                    await self._retry(lambda connection: connection.execute(release).rowcount)

    def _try_lock(self, key: str, connection: sa.Connection) -> bool:
        now = begin_writing(connection)
        for row in read_rows(connection, address=key, **self._whose):
            if row.locked_at and now < row.locked_at + LOCK_SECONDS * 1_000_000:
                return False
            connection.execute(self._update(key).values(locked_at=now))
            self._held = now
        return True

    def _release(self, key: str, held: int | None) -> sa.Update:
        return self._update(key).filter_by(locked_at=held).values(locked_at=None)

    def _update(self, key: str) -> sa.Update:
        return credentials.update().filter_by(address=key, **self._whose)
