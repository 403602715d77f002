"""An agent at the terminal, with a private hub whose project is the working directory."""

import asyncio
import logging
import signal
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext, suppress
from pathlib import Path

from mcpyard.agent import mentions
from mcpyard.agent.hosting.dispatcher import AgentRunner, ChatSession
from mcpyard.agent.tree import RunTree
from mcpyard.app.agents import AgentHost, AgentInfo
from mcpyard.app.hub import Hub
from mcpyard.app.reloading import ConfigSource
from mcpyard.cli.agent_steps import StepLog, footer
from mcpyard.cli.asking import Prompter, read_line
from mcpyard.cli.terminal import limit_hub_log, log_to_stderr, say
from mcpyard.cli.visiting import command, served_file
from mcpyard.client.answering import Callbacks
from mcpyard.config.home import Home
from mcpyard.config.model import usable_agent
from mcpyard.core.caller import OWNER
from mcpyard.store.runs import Job
from mcpyard.store.transcripts import Run
from mcpyard.transport import loop
from mcpyard.wire.text import well_formed

log = logging.getLogger("mcpyard")

_HELP = """\
@URI attaches a resource, and /NAME picks a server's prompt. Tab completes both.
/new forgets the conversation. Ctrl-C cancels a reply. /exit or Ctrl-D leaves."""
_COMPLETION_SECONDS = 5


@asynccontextmanager
async def _hosted(config: Path | None, name: str | None) -> AsyncIterator[AgentHost]:
    home = Home.find()
    source = ConfigSource(
        config or served_file(await command(home, "status")), home, hosts_registry=True
    )
    limit_hub_log(states=logging.WARNING, notes=logging.WARNING)
    hub = Hub(source)
    if name is not None:
        usable_agent(hub.config, name)
    async with hub:
        hub.audit.keep_bounded()
        yield hub.agents


@contextmanager
def _on_signals(react: Callable[[int], object]) -> Iterator[None]:
    """In place of the default, which would end the program without cancelling its calls."""
    events = asyncio.get_running_loop()
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            before = signal.signal(number, lambda n, _: events.call_soon_threadsafe(react, n))
            stack.callback(signal.signal, number, before)
        yield


class _Session:
    def __init__(self, dispatcher: AgentRunner, name: str, *, streams: bool) -> None:
        self._dispatcher = dispatcher
        self._name = name
        self._streams = streams
        self._steps = StepLog()
        self._prompter = Callbacks(Prompter(self._steps.quiet).elicit, None, ())

    def tree(self) -> RunTree:
        tree = RunTree()
        tree.ask = self._prompter
        return tree

    async def send(self, prompt: str, conversation: ChatSession | None = None) -> Run:
        tree, steps = self.tree(), self._steps
        tree.on_step = steps.step
        if self._streams:
            tree.on_text = steps.text

        def cancel(number: int) -> None:
            if tree.task:
                tree.task.cancel()
            if number == signal.SIGTERM and conversation and chat:
                chat.cancel()

        chat, job = asyncio.current_task(), Job(prompt, OWNER, is_typed=True)
        try:
            with _on_signals(cancel):
                run = await self._dispatcher.run(self._name, job, tree, conversation)
        finally:
            steps.stop_spinning()
        steps.end_line()
        steps.catch_up(run)
        if self._streams and run.answer and not any(step.kind == "model" for step in run.steps):
            steps.text(f"{run.answer}\n")  # An outside agent's comes whole.
        return run


def run_once(config: Path | None, name: str, prompt: str, streams: bool, verbose: bool) -> Run:
    async def main() -> Run:
        async with _hosted(config, name) as host:
            return await _Session(host.service.dispatcher, name, streams=streams).send(prompt)

    log_to_stderr(verbose=verbose)
    return loop.run(main())


def check_agents(config: Path | None) -> list[AgentInfo]:
    async def main() -> list[AgentInfo]:
        async with _hosted(config, None) as host:
            return await host.described()

    logging.getLogger().addHandler(logging.NullHandler())  # The faults are in what is printed.
    return loop.run(main())


def run_chat(config: Path | None, name: str, verbose: bool) -> bool:
    """Whether the last reply was whole."""

    async def main() -> bool:
        async with _hosted(config, name) as host:
            return await _chat(host.service.dispatcher, name)

    log_to_stderr(verbose=verbose)
    try:
        return loop.run(main())
    except (KeyboardInterrupt, asyncio.CancelledError):
        say("")
        return True


async def _chat(dispatcher: AgentRunner, name: str) -> bool:
    session, is_well = _Session(dispatcher, name, streams=True), True
    entry = usable_agent(dispatcher.hub.config, name)
    conversation = await dispatcher.converse(entry, OWNER, session.tree())
    is_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if is_terminal:
        say(f"You are talking with {name}.\n{_HELP}")
    with _line_editing(conversation) if is_terminal else nullcontext(), suppress(EOFError):
        while True:
            line = well_formed(await (_edited_line() if is_terminal else read_line("")))
            if line in ("/exit", "/quit"):
                break
            if line == "/help":
                say(_HELP)
            elif line == "/new":
                conversation.history.clear()
            elif line.strip():
                run = await session.send(line, conversation)
                is_well = run.status in ("completed", "cancelled")
                say(footer(run) if is_well else f"{footer(run)}\nError: {run.error}")
    return is_well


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
def _line_editing(conversation: ChatSession) -> Iterator[None]:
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
            asked = asyncio.run_coroutine_threadsafe(
                mentions.completions(conversation.toolbox, line), events
            )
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
