"""Showing that a call is alive: a spinner and bar on a terminal, plain lines elsewhere."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Self

from mcpyard.cli.terminal import printable, say
from mcpyard.wire.types import Progress

if TYPE_CHECKING:
    import rich.progress


class ProgressDisplay:
    def __init__(self, label: str) -> None:
        self._bar: rich.progress.Progress | None = None
        if sys.stderr.isatty():
            self._bar = _new_bar()
            self._task = self._bar.add_task(printable(label), total=None)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._bar:
            self._bar.stop()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    def update(self, progress: Progress) -> None:
        if self._bar:
            text = printable(progress.message) if progress.message else None
            self._bar.update(
                self._task, completed=progress.progress, total=progress.total, description=text
            )
        else:
            of_total = "" if progress.total is None else f"/{progress.total:g}"
            say(f"progress {progress.progress:g}{of_total} {progress.message or ''}".rstrip())


def _new_bar() -> "rich.progress.Progress":
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
