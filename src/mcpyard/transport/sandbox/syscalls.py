"""A seccomp filter for the few ways out that namespaces leave open."""

import errno
import os
import struct

from mcpyard.wire.errors import ConfigError

# Each processor's audit number, and its column in the tables below.
_MACHINES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}
_SOCKET = (41, 198)
_ALWAYS = {
    "add_key": (248, 217),  # The session's keyring is inherited.
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "io_uring_setup": (425, 425),  # It opens sockets without passing this filter.
}
# These hold memory that shows in no process and no folder.
_UNCOUNTED = {
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
}
_AF_VSOCK = 40  # From a virtual machine to its host, whatever the network namespace.
_X32 = 0x40000000  # From here up, every call has a second number.

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _MACHINE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _DENY = 0x7FFF0000, 0x00050000 | errno.ENOSYS  # Programs take that as an old kernel.


def seccomp_filter(*, limits_memory: bool) -> bytes:
    machine = os.uname().machine
    if machine not in _MACHINES:
        raise ConfigError(f"A sandbox needs an x86-64 or ARM64 processor, and this is {machine}.")
    audit_number, column = _MACHINES[machine]
    deny = (_RETURN, 0, 0, _DENY)
    # Each step is an operation, how many steps to skip if it holds and if not, and a value.
    steps = [(_LOAD, 0, 0, _MACHINE), (_IF_EQUAL, 1, 0, audit_number), deny]
    steps += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32), deny]
    for numbers in (_ALWAYS | (_UNCOUNTED if limits_memory else {})).values():
        steps += [(_IF_EQUAL, 0, 1, numbers[column]), deny]
    steps += [(_IF_EQUAL, 0, 3, _SOCKET[column]), (_LOAD, 0, 0, _FIRST_ARGUMENT)]
    steps += [(_IF_EQUAL, 0, 1, _AF_VSOCK), deny, (_RETURN, 0, 0, _ALLOW)]
    return b"".join(struct.pack("=HBBI", *step) for step in steps)
