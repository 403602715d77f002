"""The limit on open files. It is usually 1024, and on macOS 256, and a server takes three."""

import errno
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

_WANTED = (32_768, 10_240)  # Older macOS refuses more than the second.


@cache
def _limits_at_start() -> tuple[int, int]:
    import resource

    return resource.getrlimit(resource.RLIMIT_NOFILE)


def raise_limit() -> None:
    if sys.platform == "win32":
        return
    import resource

    soft, hard = _limits_at_start()
    for wanted in _WANTED:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(hard, wanted)
        with suppress(ValueError, OSError):
            if soft != resource.RLIM_INFINITY and soft < allowed:
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            return


def child_setup() -> Callable[[], None] | None:
    """Gives a child the limit that we started with: `select` breaks on higher descriptors."""
    if sys.platform == "win32":
        return None
    import resource

    original = _limits_at_start()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == original[0] or hard != original[1]:
        return None
    return partial(resource.setrlimit, resource.RLIMIT_NOFILE, original)


def remedy_for(error: BaseException) -> str:
    """A sentence to add to the error, if it is for want of descriptors."""
    if getattr(error, "errno", None) != errno.EMFILE:
        return ""
    return (
        " mcpyard has reached its limit on open files. Raise the hard limit (`ulimit -Hn`, or "
        "LimitNOFILE in systemd), or run fewer servers at once."
    )
