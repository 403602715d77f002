"""A run's steps as lines of text: while they happen, and as a tree afterwards."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import click

from mcpyard.cli.desk import one_line
from mcpyard.cli.progress import ProgressDisplay
from mcpyard.cli.terminal import printable, say
from mcpyard.store.transcripts import Run, Step

_WIDTH = 160


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def _brief(text: str | None) -> str:
    line = one_line((text or "")[: 4 * _WIDTH])
    return line if len(line) <= _WIDTH else f"{line[: _WIDTH - 3]}..."


def _cost(part: Run | Step) -> str:
    tokens = f"{part.input_tokens:,} tokens in, {part.output_tokens:,} out, "
    return tokens * bool(part.input_tokens or part.output_tokens) + duration(part.seconds)


def footer(run: Run) -> str:
    return f"[{run.agent}, run {run.id}: {run.status}, {_cost(run)}]"


def tree_lines(run: Run, indent: str = "") -> list[str]:
    lines = [f"{indent}{footer(run)}", f"{indent}  job: {_brief(run.prompt)}"]
    for step in run.steps:
        title = f"{step.id} {step.kind} {_brief(step.name)} {_brief(step.arguments)}".rstrip()
        lines.append(f"{indent}  {title} ({step.status}, {_cost(step)})")
        if step.run:
            lines += tree_lines(step.run, f"{indent}      ")
        elif step.text:
            lines.append(f"{indent}      {_brief(step.text)}")
    return [*lines, f"{indent}  error: {one_line(run.error)}"] if run.error else lines


class StepLog:
    """Tool calls go to stderr, and the words of the model that is spoken to go to stdout."""

    def __init__(self) -> None:
        self._shown: set[tuple[str, str, bool]] = set()
        self._is_in_a_line = False
        self._thinking: dict[int, str] = {}  # The agent of each model turn that has shown nothing.
        self._spinner = ExitStack()
        self._hushes = 0

    @contextmanager
    def quiet(self) -> Iterator[None]:
        """Without the spinner, which would overwrite what is printed or typed."""
        self._spinner.close()
        self._hushes += 1
        try:
            yield
        finally:
            self._hushes -= 1
            if self._thinking and not self._hushes:
                names = ", ".join(dict.fromkeys(self._thinking.values()))
                self._spinner.enter_context(ProgressDisplay(f"Waiting for the model of {names}"))

    def stop_spinning(self) -> None:
        with self.quiet():
            self._thinking.clear()

    def text(self, text: str) -> None:
        self.stop_spinning()
        click.echo(printable(text), nl=False)
        self._is_in_a_line = not text.endswith("\n")

    def end_line(self) -> None:
        if self._is_in_a_line:
            self._is_in_a_line = False
            click.echo()

    def step(self, run: Run, step: Step, depth: int) -> None:
        with self.quiet():
            self._thinking.pop(id(step), None)
            if step.kind != "tool" and step.status == "running":
                self._thinking[id(step)] = run.agent
            self._show(run, step, depth)

    def _show(self, run: Run, step: Step, depth: int) -> None:
        who = "    " * depth + (f"{run.agent}: " if depth else "")
        if step.kind == "model":
            if step.status != "running":
                self.end_line()
            return
        name = _brief(step.name) if step.kind == "tool" else f"sampling with {step.name}"
        for has_ended in {False: None, step.status != "running": None}:
            if (run.id, step.id, has_ended) not in self._shown:
                self._shown.add((run.id, step.id, has_ended))
                result = f"({step.status}, {duration(step.seconds)}) {_brief(step.text)}"
                line = f"<- {name} {result}" if has_ended else f"-> {name} {_brief(step.arguments)}"
                self._say(who + line)

    def catch_up(self, run: Run, depth: int = 0) -> None:
        for step in run.steps:
            if step.run:
                self._show(run, Step(step.id, step.kind, step.name, step.arguments), depth)
                self.catch_up(step.run, depth + 1)
            self._show(run, step, depth)

    def _say(self, line: str) -> None:
        self.end_line()
        if sys.stderr.isatty():
            click.secho(printable(line), err=True, dim=True)
        else:
            say(line)
