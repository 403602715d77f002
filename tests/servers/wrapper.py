"""Starts workers that ignore the end of input and SIGTERM, then becomes the given command.

One worker stays in the wrapper's process group, one leaves it, one also loses its parent, and one
drops its environment. Their ids go to the file named first.
"""

import os
import signal
import sys

signal.signal(signal.SIGTERM, signal.SIG_IGN)
for kind in ("plain", "detached", "orphan", "bare"):
    told, tell = os.pipe()
    if os.fork() == 0:
        if kind != "plain":
            os.setsid() if kind != "bare" else os.setpgid(0, 0)
        if kind == "orphan" and os.fork():
            os._exit(0)
        os.write(tell, b"%d\n" % os.getpid())
        os.execve("/bin/sleep", ["sleep", "300"], {} if kind == "bare" else os.environ)
    with open(sys.argv[1], "ab") as file:
        file.write(os.read(told, 32))
os.execv(sys.argv[2], sys.argv[2:])
