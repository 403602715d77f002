"""A throwaway PostgreSQL on loopback, which tests may stop, freeze and start again."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

PASSWORD = "password-of-the-database"


def _programs():
    """Debian keeps them off the PATH."""
    folders = [*map(str, Path("/usr/lib/postgresql").glob("*/bin")), os.environ["PATH"]]
    initdb = shutil.which("initdb", path=os.pathsep.join(folders))
    return Path(initdb).parent if initdb else pytest.skip("needs PostgreSQL's `initdb`")


class Postgres:
    """It refuses to run as root, and other users cannot enter pytest's folders."""

    def __enter__(self):
        self._programs = _programs()
        self._user = "nobody" if os.geteuid() == 0 else None
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = Path(self._scratch.name)
        self._numbers = itertools.count()
        if self._user:
            shutil.chown(self._folder, self._user)
        (self._folder / "password").write_text(PASSWORD)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        account = ["--username=tests", "--auth=password", "--pwfile=password"]
        # Like most servers, and unlike SQLite, it sorts text as a dictionary does.
        locale = ["--no-locale", "--encoding=UTF8", "--locale-provider=icu", "--icu-locale=en-US"]
        self._run("initdb", *account, *locale, "--no-sync")
        self.start()
        return self

    def __exit__(self, *exc_info):
        with self._scratch:
            if (self._folder / "data" / "postmaster.pid").exists():
                self.stop()

    def _run(self, program, *words):
        command = [self._programs / program, "--pgdata", "data", *words]
        subprocess.run(
            command, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL
        )

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self._folder} -c fsync=off"
        self._run("pg_ctl", "start", "--log=log", f"--options={options}")

    def stop(self):
        self._run("pg_ctl", "stop", "--mode=immediate")

    @contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        """Its connections stay open, and nothing comes back on them."""
        leader = int((self._folder / "data" / "postmaster.pid").read_text().split()[0])
        os.kill(leader, signal.SIGSTOP)
        children = list(
            map(int, Path(f"/proc/{leader}/task/{leader}/children").read_text().split())
        )
        try:
            _signal_all(children, signal.SIGSTOP)
            yield
        finally:
            _signal_all([*children, leader], signal.SIGCONT)

    def url(self, database="postgres"):
        return f"postgresql://tests:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self, options=""):
        import psycopg

        name = f"test{next(self._numbers)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return self.url(name)


def _signal_all(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


@contextmanager
def running_postgres():
    """Gives its URL."""
    with Postgres() as server:
        yield server.url()
