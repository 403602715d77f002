"""Opening the database, bringing it up to date, and using it off the event loop."""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import sqlalchemy as sa
from sqlalchemy.exc import SQLAlchemyError

from mcpyard.auth.oauth.encryption import Cipher
from mcpyard.config.home import Home
from mcpyard.core.background import Background
from mcpyard.core.extras import installing
from mcpyard.store.clock import start_over
from mcpyard.store.keys import make_key
from mcpyard.store.sqlite import SQLite
from mcpyard.store.tables import metadata
from mcpyard.store.tables.base import clock
from mcpyard.wire.errors import ConfigError, MCPError

if TYPE_CHECKING:
    from mcpyard.store.postgres import Postgres

T = TypeVar("T")

MIGRATIONS = Path(__file__).with_name("migrations")

_READERS = 3  # So that a long search does not hold up the check of a token.
_QUEUED_SECONDS = 0.5
_RETRY_SECONDS = 0.5


class StoreError(MCPError):
    """The database cannot be used."""


def cipher_of(connection: sa.Connection) -> Cipher:
    cipher: Cipher = connection.get_execution_options()["cipher"]
    return cipher


def known_revisions() -> list[str]:
    """Read from the file names, since importing Alembic costs a hub more than all its servers."""
    return sorted(file.name[1:5] for file in MIGRATIONS.glob("versions/v*.py"))


class Database:
    """One thread writes, in the order that was asked for. Others read, and wait for no writer."""

    def __init__(self, home: Home) -> None:
        file, url = home.database_file, home.database_url
        self.file = file
        self.cipher = Cipher(home)
        self.is_shared = bool(url)  # On PostgreSQL, where hubs on other machines may use it too.
        self.on_news: Callable[[], object] | None = None
        """Called in another thread, when PostgreSQL has announced a change or has come back."""
        self.tried_to_write = False
        self._backend = self._postgres(url) if url else SQLite(file)
        self.name = self._backend.name  # Without the password.
        self._writer = ThreadPoolExecutor(1, "mcpyard-store-write")
        self._readers = ThreadPoolExecutor(_READERS, "mcpyard-store-read")
        self._engines: dict[bool, sa.Engine] = {}  # By whether it only reads.
        self._opening = threading.Lock()
        self._locked_out_at = -math.inf
        self._retrying = Background()
        self._unopened: str | None = None

    def _postgres(self, url: str) -> "Postgres":
        try:
            from mcpyard.store.postgres import Postgres
        except ImportError:
            reason = f"MCPYARD_DATABASE_URL needs an extra. Run: {installing('postgres')}"
            raise ConfigError(reason) from None
        return Postgres(url, self._pass_on_news)

    def _pass_on_news(self) -> None:
        if listener := self.on_news:
            listener()

    @property
    def url(self) -> str:
        """For SQLAlchemy, to open another connection. It has the password, so never show it."""
        return self._backend.url.render_as_string(hide_password=False)

    @property
    def fault(self) -> str | None:
        """Why it could not be opened, or why PostgreSQL is away. Known from the first use on."""
        reason = self._backend.fault
        return self._unusable(reason) if reason else self._unopened

    async def run(self, work: Callable[[sa.Connection], T]) -> T:
        """Do the work in one transaction. The first use opens and migrates the database."""
        self._refuse_if_away()
        return await asyncio.wrap_future(self._writer.submit(self._transact, work))

    async def read(self, work: Callable[[sa.Connection], T]) -> T:
        """Like `run`, for work that writes nothing. It sees every write that has been awaited."""
        self._refuse_if_away()
        return await asyncio.wrap_future(self._readers.submit(self._transact, work, read_only=True))

    def run_eventually(self, work: Callable[[sa.Connection], object]) -> None:
        """Try until it is written, or the database is closed."""

        async def retry() -> None:
            while True:
                with suppress(StoreError):
                    await self.run(work)
                    return
                await asyncio.sleep(_RETRY_SECONDS)

        self._retrying.spawn(retry())

    @classmethod
    def once(cls, home: Home, work: Callable[[sa.Connection], T]) -> T:
        """Open, do the work and close, for a program whose event loop is not running."""
        database = cls(home)
        try:
            return database._transact(work)
        finally:
            database._dispose()

    async def close(self) -> None:
        await self._retrying.join(2 * _RETRY_SECONDS)
        await self._retrying.close()
        await asyncio.wrap_future(self._writer.submit(self._dispose))
        self._writer.shutdown()

    def _dispose(self) -> None:
        self._readers.shutdown()
        for engine in self._engines.values():
            engine.dispose()
        self._backend.close()

    def _unusable(self, reason: str) -> str:
        return f"The database {self.name} cannot be used: {reason.rstrip('.')}."

    def _refuse_if_away(self) -> None:
        if reason := self._backend.fault:
            raise StoreError(self._unusable(reason))

    def _transact(self, work: Callable[[sa.Connection], T], *, read_only: bool = False) -> T:
        self._refuse_if_away()
        backend = self._backend
        try:
            with (self._engines or self._open())[read_only].begin() as connection:
                # Or each write in the queue would wait out the same lock in its turn.
                if not read_only and time.monotonic() - self._locked_out_at < _QUEUED_SECONDS:
                    with backend.impatient(connection):
                        return work(connection)
                return work(connection)
        except (StoreError, SQLAlchemyError, OSError, backend.Error) as error:
            cause = getattr(error, "orig", None) or error
            if backend.is_locked_out(cause):
                self._locked_out_at = time.monotonic()
            reason = backend.explain(cause)
            message = error.message if isinstance(error, StoreError) else self._unusable(reason)
            if not self._engines:
                self._unopened = message
            raise StoreError(message) from None

    def _open(self) -> dict[bool, sa.Engine]:
        with self._opening:
            if self._engines:
                return self._engines
            engine = self._engine(read_only=False)
            try:
                with self._backend.alone(engine) as connection:
                    self._migrate(connection)
            except BaseException:
                engine.dispose()
                raise
            sa.event.listen(engine, "before_execute", self._note_statement)
            self._engines = {False: engine, True: self._engine(read_only=True)}
            self._unopened = None
            return self._engines

    def _engine(self, *, read_only: bool) -> sa.Engine:
        engine = self._backend.engine(read_only=read_only)
        engine.update_execution_options(cipher=self.cipher)
        return engine

    def _note_statement(
        self,
        connection: sa.Connection,
        statement: object,
        many: object,
        one: object,
        options: object,
    ) -> None:
        self.tried_to_write |= getattr(statement, "is_dml", False)

    def _migrate(self, connection: sa.Connection) -> None:
        known, current = known_revisions(), None
        if sa.inspect(connection).has_table("alembic_version"):
            current = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
        if current == known[-1]:
            return
        if current is not None and current not in known:
            raise StoreError(f"The database {self.name} is from a newer mcpyard. Upgrade this one.")
        start_over(connection)
        if current is None:
            _create(connection, known[-1])
            return
        from alembic import command
        from alembic.config import Config

        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        command.upgrade(config, "head")


def _create(connection: sa.Connection, revision: str) -> None:
    """What the migrations would build, which a test checks, without the wait for Alembic."""
    replica_id = sa.Column("version_num", sa.String(32), primary_key=True)
    version = sa.Table("alembic_version", sa.MetaData(), replica_id)
    version.create(connection, checkfirst=True)
    metadata.create_all(connection)
    connection.execute(version.insert().values(version_num=revision))
    connection.execute(clock.insert().values(id=1, written_at=0))
    make_key(connection, "sealing")  # So that no hub has to write in order to start.
