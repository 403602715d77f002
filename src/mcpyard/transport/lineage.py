"""Making sure that nothing a server starts outlives it, or us, even if we are killed.

One small process, the reaper, holds the other end of a pipe from this one. We tell it of each
child; when a child ends, or the pipe closes because we did, it ends what is left.
"""

import itertools
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

VARIABLE = "MCPYARD_LINEAGE"
DISOWNED = {VARIABLE: ""}  # For a process that is meant to outlive whoever starts it.

_numbers = itertools.count()


@cache
def _reaper(owner: int) -> tuple[int | None, str]:
    """The pipe to this process's reaper, and the mark that all our descendants carry."""
    mark = f"{owner}.{os.urandom(6).hex()}."
    if sys.platform == "win32" or getattr(sys, "frozen", False):
        return None, mark
    theirs, ours = os.pipe()
    script = str(Path(__file__).with_name("reaper.py"))
    silenced = [(os.POSIX_SPAWN_OPEN, out, os.devnull, os.O_WRONLY, 0) for out in (1, 2)]
    try:
        os.posix_spawn(
            sys.executable,
            [sys.executable, "-I", "-S", script, VARIABLE, mark],
            {k: v for k, v in os.environ.items() if k.endswith("LIBRARY_PATH")},
            file_actions=[(os.POSIX_SPAWN_DUP2, theirs, 0), *silenced],
            setpgroup=0,  # A signal to our whole group must not take it too.
        )
    finally:
        os.close(theirs)
    os.set_blocking(ours, False)
    return ours, mark


class ProcessTree:
    """One child and its descendants."""

    def __init__(self) -> None:
        self._pipe, mark = _reaper(os.getpid())
        self._mark = f"{mark}{next(_numbers)};"
        self._pid = 0
        self.environment = {VARIABLE: os.environ.get(VARIABLE, "") + self._mark}

    def begin(self, pid: int) -> None:
        self._pid = pid
        self._tell("watch")

    def end(self) -> None:
        self._tell("reap")

    def _tell(self, verb: str) -> None:
        if self._pipe is not None:
            with suppress(OSError):
                os.write(self._pipe, f"{verb} {self._pid} {self._mark}\n".encode())
