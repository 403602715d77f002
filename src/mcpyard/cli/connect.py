"""`mcpyard connect`, `status` and `stop`: finding the user's one shared hub, and talking to it."""

import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import click
import msgspec
from filelock import AsyncFileLock, Timeout

from mcpyard.cli.terminal import NO_DIRECTORY, json_option, log_to_stderr, say, show, show_json
from mcpyard.config.home import Home
from mcpyard.config.running import running_hub
from mcpyard.transport.control import ControlRequest, Purpose, StdioProxy, Streams, open_control
from mcpyard.transport.stdio import claim_stdio
from mcpyard.transport.system import DISOWNED, run_main
from mcpyard.wire.errors import MCPError

_START_SECONDS = 60
_POLL_SECONDS = 0.05


async def _reach(
    home: Home, purpose: Purpose, bundle: str | None = None
) -> tuple[bytes, Streams] | None:
    """The hub's reply and the connection, or None if no hub is running."""
    hub = running_hub(home)
    if hub is None:
        return None
    try:
        project = os.getcwdb() if purpose == "join" else None
    except OSError:
        raise MCPError(NO_DIRECTORY) from None
    try:
        reply, reader, writer = await open_control(
            hub.control_port, ControlRequest(hub.secret, purpose, project, bundle)
        )
    except TimeoutError:
        raise MCPError(f"The hub does not answer. End its process, {hub.pid}.") from None
    except OSError:
        return None  # It is on its way out.
    return reply, (reader, writer)


async def command(home: Home, purpose: Purpose) -> Any:
    reached = await _reach(home, purpose)
    if reached is None:
        return None
    reply, (_, writer) = reached
    writer.close()
    return msgspec.json.decode(reply)


def served_file(status: dict[str, Any] | None) -> Path | None:
    """The running hub's configuration. None stands for the user's own."""
    return Path(status["config"]) if status and status["config"] else None


async def _join(home: Home, bundle: str | None, may_start: bool) -> Streams | None:
    reached = await _reach(home, "join", bundle)
    if reached is None and may_start:
        try:
            home.state.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Of several that come at once, one starts the hub and the others then find it.
            async with AsyncFileLock(home.start_lock, timeout=2 * _START_SECONDS):
                reached = await _reach(home, "join", bundle) or await _start_and_join(home, bundle)
        except (OSError, Timeout) as error:
            raise MCPError(f"The hub cannot be started: {error}") from None
    return reached[1] if reached else None


async def _start_and_join(home: Home, bundle: str | None) -> tuple[bytes, Streams]:
    deadline, hub = time.monotonic() + _START_SECONDS, None
    while time.monotonic() < deadline:
        if reached := await _reach(home, "join", bundle):
            return reached
        if hub is None and running_hub(home) is None:
            written, hub = _spawn(home)
        elif hub is not None and hub.poll():
            output = home.log_file.read_bytes()[written:][-2000:].decode(errors="replace")
            raise MCPError(f"The hub did not start. {output.strip().removeprefix('Error: ')}")
        await asyncio.sleep(_POLL_SECONDS)
    raise MCPError(f"The hub did not start within {_START_SECONDS} s. See {home.log_file}.")


def _spawn(home: Home) -> tuple[int, "subprocess.Popen[bytes]"]:
    """The hub, and where its lines in the log begin."""
    detached = getattr(subprocess, "DETACHED_PROCESS", 0)
    own_home = {"MCPYARD_HOME": str(home.state)} if os.environ.get("MCPYARD_HOME") else {}
    with open(os.open(home.log_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as log:
        return log.tell(), subprocess.Popen(
            [sys.executable, "-P", "-m", "mcpyard", "serve", "--background"],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=os.path.expanduser("~") if os.path.isdir(os.path.expanduser("~")) else home.state,
            env=os.environ | own_home | DISOWNED,
            start_new_session=True,
            creationflags=detached,
        )


@click.command()
@click.option("--bundle", metavar="NAME", help="Offer only this bundle.")
def connect(bundle: str | None) -> None:
    """Join your shared hub on stdio, starting it if need be. This is what editors launch.

    The working directory is the project that servers are started in.
    """
    claim_stdio()
    log_to_stderr()
    home = Home.find()

    async def main() -> None:
        await StdioProxy(lambda may_start: _join(home, bundle, may_start)).run()

    run_main(main())


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show the running hub and its servers. The exit code is 1 if none is running."""
    from mcpyard.hub.dispatcher import ServerStatus

    report = run_main(command(Home.find(), "status"))
    if as_json:
        show_json({"running": report is not None, **(report or {})})
    if report is None:
        raise MCPError(
            "No hub is running. An editor's `mcpyard connect` starts one; so does `mcpyard serve`."
        )
    if as_json:
        return
    show("The hub is serving at {url} (process {pid}, version {version}).".format_map(report))
    show(f"Configuration: {report['config'] or 'none, so the built-in server'}")
    if report["configError"]:
        show(f"Its latest edit is not in force. {report['configError']}")
    for fault in filter(None, (report["databaseError"], report["auditError"])):
        show(fault)
    if report["log"]:
        show(f"Log: {report['log']}")
    show(f"Clients joined by `connect`: {report['joined']}\n")
    for server in msgspec.convert(report["servers"], list[ServerStatus]):
        show(str(server))
        if server.project:
            show(f"  Project: {server.project}")
        if server.history:
            marks = "".join("x" if check.error else "+" for check in server.history)
            latency = "" if server.latency_ms is None else f", last in {server.latency_ms:g} ms"
            show(f"  Checks: {marks}{latency}")
        if server.last_error and not server.error:
            show(f"  Last error, at {server.last_error.at}: {server.last_error.error}")


@click.command()
def stop() -> None:
    """Stop the running hub, once its calls have finished. An editor's next request starts it."""
    say("The hub has stopped." if stop_hub(Home.find()) else "No hub is running.")


def stop_hub(home: Home) -> bool:
    """Whether one was running."""
    hub = running_hub(home)
    if hub is None:
        return False
    run_main(command(home, "stop"))
    deadline = time.monotonic() + _START_SECONDS
    while running_hub(home) == hub:
        if time.monotonic() > deadline:
            raise MCPError(
                f"The hub (process {hub.pid}) has not stopped within {_START_SECONDS} s."
            )
        time.sleep(_POLL_SECONDS)
    return True
