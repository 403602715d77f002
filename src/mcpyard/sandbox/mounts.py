"""The files that a sandbox shows, and the symbolic links that lead to them.

Everything is mounted at its real path, and the links that lead there are made anew. So a file has
one place in the sandbox, and hiding it there hides it under every name.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from mcpyard.wire.errors import ConfigError

# "scratch" is an empty folder in memory. "blank" is one that cannot be written.
Kind = Literal["read", "write", "hide", "scratch", "blank"]

_MAX_LINKS = 40  # The kernel's own limit.
_SHOWN = ("read", "write")
_KERNEL_FOLDERS = (Path("/proc"), Path("/dev"))  # The sandbox has its own.


class ResolvedPath(NamedTuple):
    real: Path  # It need not exist.
    links: dict[Path, str]  # The real place of each link on the way, and what it says.

    def passes_through(self, folders: list[Path]) -> bool:
        return any(is_within(place, folders) for place in [self.real, *self.links])


def resolve_path(path: str | Path) -> ResolvedPath:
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
        by_path = {path: resolve_path(path) for path in [*read, *write]}
        self.writable = [by_path[path].real for path in write]
        for path, resolved in by_path.items():
            self._refuse_writable_link(resolved, f"The path {path}")
            if is_within(resolved.real, _KERNEL_FOLDERS):
                raise ConfigError(f"{path} cannot be shown: a sandbox has its own /proc and /dev.")
            if resolved.real not in self.writable and not os.path.exists(resolved.real):
                raise ConfigError(f'{path} does not exist. Create it, or take it out of "read".')
            self._kinds[resolved.real] = "write" if resolved.real in self.writable else "read"
            self._links |= resolved.links
        for folder in map(Path, ("/run", "/sys")):  # The system's sockets and switches.
            if self.shows(folder):
                self._kinds.setdefault(folder, "blank")

    def _enclosing(self, path: Path) -> Path | None:
        return next((place for place in upwards(path) if place in self._kinds), None)

    def _kind_at(self, path: Path) -> Kind | None:
        enclosing = self._enclosing(path)
        return self._kinds[enclosing] if enclosing else None

    def shows(self, path: Path) -> bool:
        return self._kind_at(path) in _SHOWN

    def writable_link(self, resolved: ResolvedPath) -> Path | None:
        """A link on the way that the server itself could have made."""
        links = (link for link in resolved.links if is_within(link.parent, self.writable))
        return next(links, None)

    def is_changeable(self, resolved: ResolvedPath) -> bool:
        return bool(self.writable_link(resolved)) or is_within(resolved.real, self.writable)

    def _refuse_writable_link(self, resolved: ResolvedPath, subject: str) -> None:
        if link := self.writable_link(resolved):
            raise ConfigError(
                f"{subject} goes through the symbolic link {link}, which the server could change. "
                'Use the real path, or keep the link out of "write".'
            )

    def add_scratch(self, folder: Path) -> None:
        resolved = resolve_path(folder)
        if not self.writable_link(resolved) and resolved.real != Path("/"):
            self._kinds.setdefault(resolved.real, "scratch")
            self._links |= resolved.links

    def show(self, resolved: ResolvedPath) -> None:
        if not self.shows(resolved.real):
            self._kinds[resolved.real] = "read"
        self._links |= resolved.links

    def enter(self, folder: Path) -> None:
        """The working directory has to exist, but need not have its contents."""
        resolved = resolve_path(folder)
        self._links |= resolved.links
        if not self.shows(resolved.real) and resolved.real != Path("/"):
            self._kinds.setdefault(resolved.real, "blank")

    def protect(self, path: str | Path) -> None:
        """It cannot be changed, even under a writable path."""
        resolved = resolve_path(path)
        self._refuse_writable_link(resolved, f"mcpyard itself, at {path},")
        if self._kind_at(resolved.real) == "write":
            self._kinds[resolved.real] = "read"

    def hide(self, path: Path) -> list[Path]:
        """Returns what would have been shown inside it. Nothing may be shown after this."""
        resolved = resolve_path(path.absolute())
        if not all(self._kind_at(link) == "hide" for link in resolved.links):
            self._refuse_writable_link(resolved, f"The way to {path}")
        inside = [place for place in self._kinds if place.is_relative_to(resolved.real)]
        lost = [place for place in inside if self._kinds.pop(place) in _SHOWN]
        if self.shows(resolved.real):
            self._kinds[resolved.real] = "hide"
        return lost

    def in_order(self) -> list[tuple[str, str]]:
        """Each folder comes before what is mounted inside it."""
        kinds = dict(self._kinds)
        for path in self._kinds:
            enclosing = self._enclosing(path.parent)
            if enclosing is None:
                continue
            between = [p for p in path.parents if p.is_relative_to(enclosing) and p != enclosing]
            if self._kinds[enclosing] == "write":
                # A mount point cannot be renamed, so none of these can be swapped for a copy.
                kinds |= dict.fromkeys(between, "write")
            elif self._kinds[enclosing] == "scratch" and between and between[-1].name[0] != ".":
                # What is written beside a named path would seem saved, and then vanish.
                kinds[between[-1]] = "blank"
        return [(str(path), kinds[path]) for path in sorted(kinds)]

    def links(self) -> dict[str, str]:
        """Those that no mount brings with it."""
        return {
            str(link): text
            for link, text in self._links.items()
            if self._kind_at(link) not in (*_SHOWN, "hide") and not is_within(link, _KERNEL_FOLDERS)
        }
