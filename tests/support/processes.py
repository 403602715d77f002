"""Watching processes that the product started."""

import os
import select
from contextlib import suppress
from pathlib import Path

from tests.support.programs import PATIENCE


def is_alive(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def wait_for_end(pid):
    with suppress(ProcessLookupError):
        handle = os.pidfd_open(pid)
        try:
            assert select.select([handle], [], [], PATIENCE)[0], f"process {pid} is still running"
        finally:
            os.close(handle)
