"""A throwaway PostgreSQL, reached only by a socket in its own folder."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest


def _programs():
    """Debian keeps them off the PATH."""
    folders = [*map(str, Path("/usr/lib/postgresql").glob("*/bin")), os.environ["PATH"]]
    initdb = shutil.which("initdb", path=os.pathsep.join(folders))
    return Path(initdb).parent if initdb else pytest.skip("needs PostgreSQL's `initdb`")


@contextmanager
def running_postgres():
    """Gives its URL. It refuses to run as root, and other users cannot enter pytest's folders."""
    programs = _programs()
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *words):
            command = [programs / program, "--pgdata", "data", *words]
            subprocess.run(command, cwd=folder, user=user, check=True)

        run("initdb", "--username=tests", "--auth=trust", "--no-locale", "-E", "UTF8", "--no-sync")
        run("pg_ctl", "start", "--log=log", f"--options=-c listen_addresses= -k {folder}")
        try:
            yield f"postgresql://tests@/postgres?host={folder}"
        finally:
            run("pg_ctl", "stop", "--mode=immediate")
