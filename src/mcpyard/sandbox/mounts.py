"""The files that a sandbox shows, and the symbolic links that lead to them.

Everything is mounted at its real path, and the links that lead there are made anew. So a file has
one place in the sandbox, and hiding it there hides it under every name.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from mcpyard.wire.errors import ConfigError

_MAX_LINKS = 40  # The kernel's own limit.
# "scratch" is an empty folder in memory. "blank" is one that cannot be written.
Kind = Literal["read", "write", "hide", "scratch", "blank"]

_SHOWN = ("read", "write")
_KERNELS = (Path("/proc"), Path("/dev"))  # The sandbox has its own.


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


class Mounts:
    def __init__(self, read: list[str], write: list[str]) -> None:
        self._kinds: dict[Path, Kind] = {}
        self._links: dict[Path, str] = {}
        trails = {path: trace(path) for path in [*read, *write]}
        self.writable = [trails[path].real for path in write]
        for path, trail in trails.items():
            self._refuse_planted(trail, f"The path {path}")
            if is_within(trail.real, _KERNELS):
                raise ConfigError(f"{path} cannot be shown: a sandbox has its own /proc and /dev.")
            if trail.real not in self.writable and not os.path.exists(trail.real):
                raise ConfigError(f'{path} does not exist. Create it, or take it out of "read".')
            self._kinds[trail.real] = "write" if trail.real in self.writable else "read"
            self._links |= trail.links
        for folder in map(Path, ("/run", "/sys")):  # The system's sockets and switches.
            if self.shows(folder):
                self._kinds.setdefault(folder, "blank")

    def _around(self, path: Path) -> Path | None:
        return next((place for place in upwards(path) if place in self._kinds), None)

    def _kind_at(self, path: Path) -> Kind | None:
        around = self._around(path)
        return self._kinds[around] if around else None

    def shows(self, path: Path) -> bool:
        return self._kind_at(path) in _SHOWN

    def planted(self, trail: ResolvedPath) -> Path | None:
        """A link on the way that the server itself could have made."""
        return next((link for link in trail.links if is_within(link.parent, self.writable)), None)

    def could_be_forged(self, trail: ResolvedPath) -> bool:
        return bool(self.planted(trail)) or is_within(trail.real, self.writable)

    def _refuse_planted(self, trail: ResolvedPath, subject: str) -> None:
        if link := self.planted(trail):
            raise ConfigError(
                f"{subject} goes through the symbolic link {link}, which the server could change. "
                'Use the real path, or keep the link out of "write".'
            )

    def add_scratch(self, folder: Path) -> None:
        trail = trace(folder)
        if not self.planted(trail) and trail.real != Path("/"):
            self._kinds.setdefault(trail.real, "scratch")
            self._links |= trail.links

    def show(self, trail: ResolvedPath) -> None:
        if not self.shows(trail.real):
            self._kinds[trail.real] = "read"
        self._links |= trail.links

    def enter(self, folder: Path) -> None:
        """The working directory has to exist, but need not have its contents."""
        trail = trace(folder)
        self._links |= trail.links
        if not self.shows(trail.real) and trail.real != Path("/"):
            self._kinds.setdefault(trail.real, "blank")

    def protect(self, path: str | Path) -> None:
        """It cannot be changed, even under a writable path."""
        trail = trace(path)
        self._refuse_planted(trail, f"mcpyard itself, at {path},")
        if self._kind_at(trail.real) == "write":
            self._kinds[trail.real] = "read"

    def hide(self, path: Path) -> list[Path]:
        """Returns what would have been shown inside it. Nothing may be shown after this."""
        trail = trace(path.absolute())
        if not all(self._kind_at(link) == "hide" for link in trail.links):
            self._refuse_planted(trail, f"The way to {path}")
        inside = [place for place in self._kinds if place.is_relative_to(trail.real)]
        lost = [place for place in inside if self._kinds.pop(place) in _SHOWN]
        if self.shows(trail.real):
            self._kinds[trail.real] = "hide"
        return lost

    def in_order(self) -> list[tuple[str, str]]:
        """Each folder comes before what is mounted inside it."""
        kinds = dict(self._kinds)
        for path in self._kinds:
            around = self._around(path.parent)
            if around is None:
                continue
            between = [p for p in path.parents if p.is_relative_to(around) and p != around]
            if self._kinds[around] == "write":
                # A mount point cannot be renamed, so none of these can be swapped for a copy.
                kinds |= dict.fromkeys(between, "write")
            elif self._kinds[around] == "scratch" and between and between[-1].name[0] != ".":
                # What is written beside a named path would seem saved, and then vanish.
                kinds[between[-1]] = "blank"
        return [(str(path), kinds[path]) for path in sorted(kinds)]

    def links(self) -> dict[str, str]:
        """Those that no mount brings with it."""
        return {
            str(link): text
            for link, text in self._links.items()
            if self._kind_at(link) not in (*_SHOWN, "hide") and not is_within(link, _KERNELS)
        }
