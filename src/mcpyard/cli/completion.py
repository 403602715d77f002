"""`mcpyard completion`, and the names that Tab offers. A fault only means that it offers none."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import click
from click.shell_completion import get_completion_class

from mcpyard.wire.errors import MCPError
from mcpyard.wire.methods import PROMPTS, RESOURCES, TOOLS, ListKind

_VARIABLE = "_MCPYARD_COMPLETE"
_PATIENCE_SECONDS = 10


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script with which Tab completes commands, servers and tools.

    For bash, add to ~/.bashrc: eval "$(mcpyard completion bash)"
    """
    kind, root = get_completion_class(shell), click.get_current_context().find_root().command
    assert kind
    click.echo(kind(root, {}, "mcpyard", _VARIABLE).source())


def server_names(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    from mcpyard.cli.running import command
    from mcpyard.config.home import Home
    from mcpyard.config.load import read_config
    from mcpyard.transport.system import run_main

    home, names = Home.find(), []
    with suppress(MCPError):
        status = run_main(command(home, "status"))
        names += [server["server"] for server in status["servers"]] if status else []
        names += read_config(home.config_file).servers
    return _matching(names, typed)


def tool_names(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    return _matching(_offered(ctx, TOOLS), typed)


def prompt_names(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    return _matching(_offered(ctx, PROMPTS), typed)


def resource_uris(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    return _matching(_offered(ctx, RESOURCES), typed)


def _offered(ctx: click.Context, kind: ListKind) -> list[Any]:
    """By the hub. Tab does not run a command that is still being typed as --server."""
    from mcpyard.cli.options import ServerOptions
    from mcpyard.transport.system import run_main
    from mcpyard.wire.fields import plain

    async def listed() -> list[Any]:
        async with client:
            return [item.get(kind.identifier) for item in plain(await client._list(kind))]

    os.environ.pop(_VARIABLE, None)  # Or each mcpyard that this starts would complete too.
    with suppress(MCPError, OSError):
        if not ctx.params.get("server"):
            client = ServerOptions(None, (), None, (), _PATIENCE_SECONDS, False, False).client()
            return run_main(listed())
    return []


def _matching(names: Iterable[Any], typed: str) -> list[str]:
    """A shell puts these on the command line as they are, so a server's odd names are left out."""
    plain = (name for name in dict.fromkeys(names) if isinstance(name, str))
    return [
        n for n in plain if n.startswith(typed) and all(c.isalnum() or c in "_-.:/@" for c in n)
    ]
