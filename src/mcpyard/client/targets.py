"""The ways in which a program may name a server."""

import os
import shlex
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from mcpyard.core.call import Handler
from mcpyard.core.masking import Masker
from mcpyard.era.inbound.service import Service
from mcpyard.era.revisions import REVISIONS
from mcpyard.server.server import Server
from mcpyard.transport.dialing import Address, Command, Destination, is_url
from mcpyard.wire.headers import TOKEN

AnyTarget = str | Path | Sequence[str] | Server | Handler

CONFIG_SUFFIXES = (".json", ".jsonc", ".toml")


def resolve(
    target: AnyTarget,
    headers: Mapping[str, str],
    env: Mapping[str, str],
    cwd: str | Path | None,
    transport: Literal["http", "sse"] | None,
    protocol: str | None,
) -> Destination:
    if protocol is not None and protocol not in REVISIONS:
        raise ValueError(f"protocol must be one of {', '.join(REVISIONS)}, not {protocol!r}.")
    if isinstance(target, Mapping) or (isinstance(target, str | Path) and is_config(target)):
        raise TypeError("A Client has one server. For an mcpServers file, use ClientGroup(path).")
    is_address = names_address(target)
    if (headers or transport) and not is_address:
        raise ValueError("headers and transport are for a URL, which begins with http(s)://.")
    if (env or cwd) and (is_address or callable(target)):
        raise ValueError("env and cwd are for a command or a Python file.")
    if isinstance(target, Server):
        return Destination(target.name, target._serving, protocol)
    if serving := getattr(target, "_serving", None):  # A `Hub`, which is too heavy to import.
        return Destination("The hub", serving, protocol)
    if callable(target):
        return Destination("The handler", partial(_serving_handler, target), protocol)
    masker = Masker()
    if isinstance(target, str) and is_address:
        if not is_url(target):
            raise ValueError("A server's URL must be a valid http:// or https:// address.")
        _check_headers(headers)
        masker.learn_setting("url", target)
        for name, value in headers.items():
            masker.learn_setting(name, value, is_private=True)
        address = Address(target, dict(headers), transport)
        return Destination(str(urlsplit(target).hostname), address, protocol, masker=masker)
    words = _words(target, cwd)
    if not words:
        raise ValueError("Name a server: a URL, a command, or a Server.")
    command = Command(
        _runnable(words, cwd),
        {k: str(v) for k, v in env.items()},
        None if cwd is None else str(cwd),
    )
    masker.learn_arguments(words[1:])
    for name, value in command.env.items():
        masker.learn_setting(name, value)
    return Destination(os.path.basename(words[0]), command, protocol, masker=masker)


def _check_headers(headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        if not (TOKEN.fullmatch(name) and value.replace("\t", "").isprintable()):
            raise ValueError(
                f"The header {name!r} cannot be sent. Its name must be one word, and its value one "
                "line, without a line break at its end."
            )


@asynccontextmanager
async def _serving_handler(handler: Handler) -> AsyncIterator[Service]:
    yield Service(handler, {"name": "handler", "version": "0"})


def names_address(target: AnyTarget) -> bool:
    """Valid or not. A URL further on is a command's argument."""
    return isinstance(target, str) and "://" in target.partition(" ")[0]


def is_config(target: str | Path) -> bool:
    return str(target).endswith(CONFIG_SUFFIXES) and os.path.isfile(target)


def _words(target: str | Path | Sequence[str], cwd: str | Path | None) -> list[str]:
    if isinstance(target, Path):
        return [str(target)]
    if isinstance(target, str):
        if os.path.isfile(os.path.join(cwd or "", target)):
            return [target]
        if os.name == "posix":
            return shlex.split(target)
        return [word.strip('"') for word in shlex.split(target, posix=False)]
    return [str(word) for word in target]


def _runnable(words: list[str], cwd: str | Path | None) -> tuple[str, ...]:
    """A lone Python file is run by this interpreter; one of ours need not call `run` itself."""
    script = Path(cwd or "", words[0])
    if script.suffix != ".py" or not script.is_file():
        return tuple(words)
    if len(words) == 1 and b"mcpyard" in script.read_bytes():
        return sys.executable, "-P", "-m", "mcpyard", "run", words[0]
    return sys.executable, *words
