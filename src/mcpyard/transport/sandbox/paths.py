"""Where a path really leads, and by which symbolic links."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from mcpyard.wire.errors import ConfigError

_MAX_LINKS = 40  # The kernel's own limit.


class ResolvedPath(NamedTuple):
    real: Path  # It need not exist.
    links: dict[Path, str]  # The real place of each link on the way, and what it says.


def trace(path: str | Path) -> ResolvedPath:
    real, links = Path("/"), {}
    ahead = list(reversed(Path(path).parts))
    followed = 0
    while ahead:
        name = ahead.pop()
        step = real.parent if name == ".." else real / name
        if not os.path.islink(step):
            real = step
            continue
        followed += 1
        if followed > _MAX_LINKS:
            raise ConfigError(f"{path} is a loop of symbolic links.")
        links[step] = os.readlink(step)
        ahead += reversed(Path(links[step]).parts)
    return ResolvedPath(real, links)


def is_within(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def upwards(folder: Path) -> list[Path]:
    return [folder, *folder.parents]
