"""`mcpyard agent`: run an agent at the terminal, or queue its runs for the hub."""

import asyncio
import logging
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TypeVar, get_args

import click

from mcpyard.agent.loop import ChatSession
from mcpyard.agent.toolbox import completions
from mcpyard.agent.tree import RunTree, ignore
from mcpyard.app.agents import AgentHost
from mcpyard.app.hub import Hub
from mcpyard.app.reload import ConfigSource, joined
from mcpyard.cli.admin import AdminContext, one_line, report, with_admin_context
from mcpyard.cli.options import Prompter, read_line
from mcpyard.cli.running import command, served_file
from mcpyard.cli.terminal import (
    ProgressDisplay,
    json_option,
    limit_hub_log,
    log_to_stderr,
    printable,
    say,
    show,
    verbose_option,
)
from mcpyard.client.callbacks import Callbacks
from mcpyard.config.home import Home
from mcpyard.config.model import usable_agent
from mcpyard.config.running import running_hub
from mcpyard.core.call import OWNER
from mcpyard.core.extras import require
from mcpyard.store.registry import read_additions
from mcpyard.store.runs import Job, RunQuery, Runs, queue_of
from mcpyard.store.transcripts import Run, RunStatus, Step
from mcpyard.transport.system import run_main
from mcpyard.wire.errors import MCPError
from mcpyard.wire.text import well_formed

T = TypeVar("T")

_WIDTH = 160
_MAX_PROMPT_BYTES = 16 * 1024 * 1024
_COMPLETION_SECONDS = 5
_HELP = """\
@URI attaches a resource, and /NAME picks a server's prompt. Tab completes both.
/new forgets the conversation. Ctrl-C cancels a reply. /exit or Ctrl-D leaves."""

_config_option = click.option(
    "--config",
    type=click.Path(path_type=Path),
    help="The file that defines it. Default: the running hub's, or else your own.",
)


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def _brief(text: str | None) -> str:
    line = one_line((text or "")[: 4 * _WIDTH])
    return line if len(line) <= _WIDTH else f"{line[: _WIDTH - 3]}..."


def _cost(part: Run | Step) -> str:
    tokens = f"{part.input_tokens:,} tokens in, {part.output_tokens:,} out, "
    return tokens * bool(part.input_tokens or part.output_tokens) + _duration(part.seconds)


def _footer(run: Run) -> str:
    return f"[{run.agent}, run {run.id}: {run.status}, {_cost(run)}]"


def _tree_lines(run: Run, indent: str = "") -> list[str]:
    lines = [f"{indent}{_footer(run)}", f"{indent}  job: {_brief(run.prompt)}"]
    for step in run.steps:
        title = f"{step.id} {step.kind} {_brief(step.name)} {_brief(step.arguments)}".rstrip()
        lines.append(f"{indent}  {title} ({step.status}, {_cost(step)})")
        if step.run:
            lines += _tree_lines(step.run, f"{indent}      ")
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
        self._quiet_depth = 0

    @contextmanager
    def quiet(self) -> Iterator[None]:
        """Without the spinner, which would overwrite what is printed or typed."""
        self._spinner.close()
        self._quiet_depth += 1
        try:
            yield
        finally:
            self._quiet_depth -= 1
            if self._thinking and not self._quiet_depth:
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
        for has_ended in (False, step.status != "running"):
            if (run.id, step.id, has_ended) not in self._shown:
                self._shown.add((run.id, step.id, has_ended))
                result = f"({step.status}, {_duration(step.seconds)}) {_brief(step.text)}"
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


def _read_prompt(context: click.Context, parameter: click.Parameter, text: str) -> str:
    if text == "-":
        data = sys.stdin.buffer.read(_MAX_PROMPT_BYTES + 1)
        if len(data) > _MAX_PROMPT_BYTES:
            raise click.BadParameter("it is over the limit of 16 MiB.")
        text = data.decode("utf-8-sig", "replace")
    if not text.strip():
        raise click.BadParameter("it is empty.")
    return well_formed(text)


@click.group()
def agent() -> None:
    """Run agents: models that use the hub's tools, and hand work to each other."""


@agent.command()
@click.argument("name")
@click.argument("prompt", callback=_read_prompt)
@_config_option
@json_option
@verbose_option
def run(name: str, prompt: str, config: Path | None, as_json: bool, verbose: bool) -> None:
    """Do one job here, and print the answer. With - as PROMPT, it is read from stdin.

    In PROMPT, @URI attaches a resource, and /NAME at the start picks a server's prompt.
    """
    streams = sys.stdout.isatty() and not as_json  # A pipe gets the answer, and nothing before it.
    log_to_stderr(verbose=verbose)
    ended = _with_hub(config, name, lambda host: _Terminal(host, name, streams).send(prompt))
    _conclude(ended, as_json, is_shown=streams)


@agent.command()
@click.argument("name")
@_config_option
@verbose_option
def chat(name: str, config: Path | None, verbose: bool) -> None:
    """Talk with an agent. Tab completes @URI and /NAME, and Ctrl-C cancels a reply."""
    log_to_stderr(verbose=verbose)
    try:
        if not _with_hub(config, name, lambda host: _Terminal(host, name, streams=True).chat()):
            sys.exit(1)
    except (KeyboardInterrupt, asyncio.CancelledError):
        say("")


@agent.command()
@_config_option
@json_option
def status(config: Path | None, as_json: bool) -> None:
    """List the agents, and check their entries and the outside ones."""
    logging.getLogger().addHandler(logging.NullHandler())  # The faults are in what is printed.
    agents = _with_hub(config, None, AgentHost.described)
    lines = []
    for each in agents:
        own = f"model {each.model or '-'}, bundle {each.bundle or '-'}"
        kind = "outside" if each.is_outside else own
        lines.append(one_line(f"{each.name} ({kind}) {each.description or ''}"))
        lines += [f"  {one_line(each.error)}"] if each.error else []
    report(agents, as_json, lines or ['There are no agents. Define them under "agents".'])
    if any(each.error for each in agents):
        sys.exit(1)


@agent.command()
@click.argument("name")
@click.argument("prompt", callback=_read_prompt)
@_config_option
@json_option
def submit(name: str, prompt: str, config: Path | None, as_json: bool) -> None:
    """Queue a job for the hub, and print the run's id. The run survives a restart."""

    async def work(admin: AdminContext) -> Run:
        file = (ConfigSource(config, admin.home) if config else admin.source).read_file()
        usable_agent(joined(file, await admin.database.read(read_additions)), name)
        require("dbos")
        queue = queue_of(file.path)
        is_served = running_hub(admin.home) and queue_of(admin.source.path) == queue
        if not (is_served or admin.database.is_shared):
            say(f"It waits until a hub serves that file: mcpyard serve {file.path}")
        return await Runs(admin.database).submit(name, Job(prompt, OWNER, is_typed=True), queue)

    queued = with_admin_context(work)
    report(queued, as_json, [queued.id])


@agent.command("list")
@click.option("--agent", "name", metavar="NAME", help="Only this agent's.")
@click.option("--status", type=click.Choice(get_args(RunStatus)))
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True)
@json_option
def list_(name: str | None, status: RunStatus | None, limit: int, as_json: bool) -> None:
    """List runs, the newest first."""
    query = RunQuery(name and well_formed(name), status, None, limit)
    runs = with_admin_context(lambda admin: Runs(admin.database).find(query), only_reads=True)
    width = max((len(run.agent) for run in runs), default=0)
    lines = [
        f"{run.id}  {run.began_at.astimezone():%Y-%m-%d %H:%M}  {run.agent:{width}}  "
        f"{run.status:9}  {_duration(run.seconds):>7}  {one_line(run.prompt)[:50]}"
        for run in runs
    ]
    report(runs, as_json, lines or ["There are no such runs."])


@agent.command("show")
@click.argument("run_id", metavar="RUN")
@json_option
def show_(run_id: str, as_json: bool) -> None:
    """Show a run as a tree of model turns, tool calls and other agents' runs."""
    found = with_admin_context(lambda admin: Runs(admin.database).get(run_id), only_reads=True).run
    report(found, as_json, _tree_lines(found))


@agent.command()
@click.argument("run_id", metavar="RUN")
@json_option
def follow(run_id: str, as_json: bool) -> None:
    """Show a run's steps until it ends, and print its answer. Ctrl-C leaves it running."""

    async def work(admin: AdminContext) -> Run:
        steps = StepLog()
        async for latest in Runs(admin.database).follow(run_id):
            if latest.status == "queued":
                say("It waits for its turn, or for a hub that serves its agent.")
            steps.catch_up(latest)
        return latest

    _conclude(with_admin_context(work, only_reads=True), as_json)


@agent.command()
@click.argument("run_id", metavar="RUN")
@json_option
def cancel(run_id: str, as_json: bool) -> None:
    """Cancel a run, with its calls in flight and its delegates."""
    ended = with_admin_context(lambda admin: Runs(admin.database).cancel(run_id))
    if ended.status != "cancelled":
        raise MCPError(f"The run has already ended: it is {ended.status}.")
    report(ended, as_json, [f"The run {ended.id} is cancelled."])


def _conclude(run: Run, as_json: bool, *, is_shown: bool = False) -> None:
    if as_json:
        report(run, True, [])
    elif run.answer and not is_shown:
        show(run.answer)
    say(_footer(run))
    if run.status != "completed":
        say(f"Error: {run.error}\n`mcpyard agent show {run.id}` has the transcript.")
        sys.exit(130 if run.status == "cancelled" else 1)


def _with_hub(
    config: Path | None, name: str | None, work: Callable[[AgentHost], Awaitable[T]]
) -> T:
    """The hub is this command's own. It does not start unless the named agent is usable."""

    async def main() -> T:
        home = Home.find()
        path = config or served_file(await command(home, "status"))
        limit_hub_log(states=logging.WARNING, notes=logging.WARNING)
        hub = Hub(ConfigSource(path, home, hosts_registry=True))
        if name is not None:
            usable_agent(hub.config, name)
        async with hub:
            hub.audit.keep_bounded()
            return await work(hub.agents)

    return run_main(main())


@contextmanager
def _on_signals(react: Callable[[int], object]) -> Iterator[None]:
    """In place of the default, which would end the program without cancelling its calls."""
    events = asyncio.get_running_loop()
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            before = signal.signal(number, lambda n, _: events.call_soon_threadsafe(react, n))
            stack.callback(signal.signal, number, before)
        yield


class _Terminal:
    """Runs one agent for the person at the terminal."""

    def __init__(self, host: AgentHost, name: str, streams: bool) -> None:
        self._runner = host.service.runner
        self._name = name
        self._streams = streams
        self._steps = StepLog()
        self._ask = Callbacks(Prompter(self._steps.quiet).elicit, None, ())

    async def send(self, prompt: str, session: ChatSession | None = None) -> Run:
        steps = self._steps
        tree = RunTree(
            self._ask, on_text=steps.text if self._streams else ignore, on_step=steps.step
        )

        def cancel(number: int) -> None:
            if tree.task:
                tree.task.cancel()
            if number == signal.SIGTERM and session and sending:
                sending.cancel()

        sending, job = asyncio.current_task(), Job(prompt, OWNER, is_typed=True)
        try:
            with _on_signals(cancel):
                run = await self._runner.run(self._name, job, tree, session)
        finally:
            steps.stop_spinning()
        steps.end_line()
        steps.catch_up(run)
        if self._streams and run.answer and not any(step.kind == "model" for step in run.steps):
            steps.text(f"{run.answer}\n")  # A remote agent's comes whole.
        return run

    async def chat(self) -> bool:
        """Whether the last reply was whole."""
        entry, is_whole = usable_agent(self._runner.hub.config, self._name), True
        session = await self._runner.open_session(entry, OWNER, RunTree(self._ask))
        is_terminal = sys.stdin.isatty() and sys.stdout.isatty()
        if is_terminal:
            say(f"You are talking with {self._name}.\n{_HELP}")
        with _line_editing(session) if is_terminal else nullcontext(), suppress(EOFError):
            while True:
                line = well_formed(await (_edited_line() if is_terminal else read_line("")))
                if line in ("/exit", "/quit"):
                    break
                if line == "/help":
                    say(_HELP)
                elif line == "/new":
                    session.history.clear()
                elif line.strip():
                    run = await self.send(line, session)
                    is_whole = run.status in ("completed", "cancelled")
                    say(_footer(run) if is_whole else f"{_footer(run)}\nError: {run.error}")
        return is_whole


async def _edited_line() -> str:
    """The hub's servers must be looked after meanwhile, so it is typed on another thread."""
    line: Future[str] = Future()
    line.set_running_or_notify_cancel()

    def read() -> None:
        try:
            line.set_result(input("\n> "))
        except (EOFError, ValueError):
            line.set_exception(EOFError())

    threading.Thread(target=read, daemon=True).start()
    return await asyncio.wrap_future(line)


@contextmanager
def _line_editing(session: ChatSession) -> Iterator[None]:
    if sys.platform == "win32":  # Its console edits lines by itself.
        yield
        return
    import readline
    import termios

    events = asyncio.get_running_loop()
    found: list[str] = []

    def complete(word: str, number: int) -> str | None:
        if number == 0:
            line = readline.get_line_buffer()[: readline.get_endidx()]
            asked = asyncio.run_coroutine_threadsafe(completions(session.toolbox, line), events)
            found[:] = filter(str.isprintable, asked.result(_COMPLETION_SECONDS))
        return found[number] if number < len(found) else None

    readline.set_completer(complete)
    readline.set_completer_delims(" ")
    is_libedit = "libedit" in (readline.__doc__ or "")
    readline.parse_and_bind("bind ^I rl_complete" if is_libedit else "tab: complete")
    settings = termios.tcgetattr(sys.stdin)
    try:
        yield
    finally:  # A line that is abandoned would leave the terminal without its echo.
        termios.tcsetattr(sys.stdin, termios.TCSANOW, settings)
