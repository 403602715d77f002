"""The options that say which server a command talks to, and the client that they make."""

import os
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click
from msgspec import Struct

from mcpyard.auth.oauth.encryption import KEY_VARIABLE, Cipher
from mcpyard.auth.owner import TOKEN_VARIABLE, owner_token
from mcpyard.cli.arguments import header_option, refuse_a_bare_address
from mcpyard.cli.terminal import json_option, verbose_option
from mcpyard.client.client import Client
from mcpyard.client.targets import CONFIG_SUFFIXES, names_address, resolve
from mcpyard.config.home import Home
from mcpyard.config.reading import read_config
from mcpyard.config.running import running_hub
from mcpyard.core.caller import OWNER
from mcpyard.era.revisions import REVISIONS
from mcpyard.transport.dialing import Destination
from mcpyard.wire.errors import MCPError
from mcpyard.wire.headers import TOKEN

F = TypeVar("F", bound=Callable[..., Any])

protocol_option = click.option(
    "--protocol", type=click.Choice(list(REVISIONS)), help="Skip detection."
)

_OPTIONS = [
    click.option(
        "-s",
        "--server",
        metavar="TARGET",
        help="A URL, a command in quotes, a Python file or an mcpServers file. "
        "The default is the running hub.",
    ),
    header_option,
    protocol_option,
    click.option(
        "--root", "roots", multiple=True, metavar="FOLDER", help="Offer the server this root."
    ),
    click.option(
        "--timeout",
        type=click.FloatRange(0, min_open=True),
        default=60,
        show_default=True,
        metavar="SECONDS",
        help="How long to wait without any progress.",
    ),
    json_option,
    verbose_option,
]


def server_options(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


class ServerOptions(Struct):
    server: str | None
    headers: tuple[str, ...]
    protocol: str | None
    roots: tuple[str, ...]
    timeout: float
    as_json: bool
    verbose: bool

    def client(self, **callbacks: Any) -> Client:
        home = Home.find()
        target: str | list[str] = self.server or f"{_hub_origin(home)}/mcp"
        if self.server:
            refuse_a_slip(self.server)
        headers = dict(map(parse_header, self.headers))
        env = typed_commands_environment()
        if self.server and names_config(self.server):
            read_config(Path(self.server))  # Its mistakes read better from here than from a child.
            target = [sys.executable, "-P", "-m", "mcpyard", "serve", "--stdio", self.server]
            env[KEY_VARIABLE] = os.environ.get(KEY_VARIABLE, "")
        is_address = names_address(target)
        if is_address and _is_own_hub(str(target), home):
            headers.setdefault("authorization", f"Bearer {owner_token(home)}")
        try:
            place = resolve(target, headers, {} if is_address else env, None, None, self.protocol)
            return Client(
                _with_login(place, str(target), home) if is_address else place,
                roots=self.roots,
                timeout=self.timeout,
                **callbacks,
            )
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--server") from None


def _with_login(target: Destination, url: str, home: Home) -> Destination:
    """The one that `mcpyard login URL` has stored, if any."""
    from mcpyard.auth.oauth.attaching import attached, login_advice, stored_name, wants_login
    from mcpyard.auth.oauth.options import OAuth

    if not wants_login(target, None):
        return target
    options, cipher = OAuth(), Cipher(home)
    if cipher.has_key:  # Without one there is no login, and no need to load the database.
        from mcpyard.store.credentials import Credentials
        from mcpyard.store.database import Database

        database = Database(home)
        options = OAuth(storage=Credentials(database, cipher, OWNER.principal, stored_name(url)))
    return attached(target, options, partial(login_advice, url, OWNER.principal, None))


def typed_commands_environment() -> dict[str, str]:
    """A command that the person typed themselves gets all of theirs, but for the hub's keys."""
    return {k: v for k, v in os.environ.items() if k not in (TOKEN_VARIABLE, KEY_VARIABLE)}


def names_config(target: str) -> bool:
    is_one_path = os.path.isfile(target) or not (" " in target or "://" in target)
    return is_one_path and target.endswith(CONFIG_SUFFIXES)


def refuse_a_slip(target: str) -> None:
    """Either would be taken for a command, and fail in a way that misleads."""
    refuse_a_bare_address(target)
    is_script = target.endswith(".py") and not (" " in target or "://" in target)
    if is_script and not (os.path.exists(target) or shutil.which(target)):
        raise MCPError(f"There is no file {os.path.abspath(target)}.")


def _hub_origin(home: Home) -> str:
    hub = running_hub(home)
    if hub is None:
        raise MCPError("No hub is running. Start one with `mcpyard serve`, or name a --server.")
    return hub.origin


def _is_own_hub(url: str, home: Home) -> bool:
    """The owner's token goes to the owner's hub, and nowhere else."""
    hub = running_hub(home)
    return hub is not None and url.replace("//localhost:", "//127.0.0.1:", 1).startswith(
        f"{hub.origin}/"
    )


def parse_header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not (colon and TOKEN.fullmatch(name.strip()) and value.isprintable()):
        raise click.BadParameter("write it as 'Name: value'.", param_hint="--header")
    return name.strip().lower(), value.strip()
