"""The limit on open files. It is usually 1024, and on macOS 256, and a server takes three."""

import sys
from contextlib import suppress
from functools import cache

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
