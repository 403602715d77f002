"""A network that has only loopback, and processes that all end with it.

Run as a program, this file is the namespace's first process. It hands out a listening socket, so
that the test can serve inside the namespace, and ends when the test's end of the channel closes.
"""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

_IS_ROOT = os.geteuid() == 0
UNSHARE = ["unshare", "--net", "--pid", "--fork", "--mount-proc"]
UNSHARE += [] if _IS_ROOT else ["--map-root-user"]


@contextmanager
def namespace():
    """Yields the words that run a command inside, and a socket that listens there."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen([*UNSHARE, sys.executable, "-I", __file__], stdin=theirs)
    with process, ours:
        _, [descriptor], _, _ = socket.recv_fds(ours, 1, 1)
        first = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().strip()
        enter = ["nsenter", "--target", first, "--net", "--pid", "--mount"]
        enter += [] if _IS_ROOT else ["--user", "--preserve-credentials"]
        with socket.socket(fileno=descriptor) as listener:
            yield enter, listener


def main():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Orphans come here, and must not stay zombies.
    with socket.socket(fileno=0) as channel, socket.create_server(("127.0.0.1", 0)) as listener:
        socket.send_fds(channel, [b"."], [listener.fileno()])
        channel.recv(1)


if __name__ == "__main__":
    main()
