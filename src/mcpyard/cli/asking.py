"""Putting a server's questions to the person at the terminal."""

import asyncio
import os
import select
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any

import click

from mcpyard.cli.arguments import from_text
from mcpyard.cli.terminal import printable, say
from mcpyard.core.validation import SchemaCheck, describe
from mcpyard.wire.errors import MCPError
from mcpyard.wire.types import ElicitRequest, ElicitResult, SamplingRequest, SamplingResult, Text

_GLANCE_SECONDS = 0.1


class Prompter:
    """Reads standard input, so answers can also be piped in, one to a line."""

    def __init__(self, quiet_display: Callable[[], AbstractContextManager[object]]) -> None:
        self._quiet_display = quiet_display
        self._turn = asyncio.Lock()

    async def elicit(self, request: ElicitRequest) -> ElicitResult:
        async with self._turn:
            with self._quiet_display():
                say(f"\nThe server asks: {request.message}")
                try:
                    return await self._fill_in(request)
                except EOFError:
                    say("\nThe input ended, so the question is cancelled.")
                    return ElicitResult("cancel")

    async def sample(self, request: SamplingRequest) -> SamplingResult:
        async with self._turn:
            with self._quiet_display():
                say("\nThe server asks for a model's reply. Type one, or nothing to refuse.")
                if request.system_prompt:
                    say(f"  system: {request.system_prompt}")
                for message in request.messages:
                    say(f"  {message.role}: {message.text or '[not text]'}")
                try:
                    reply = await _read_line("assistant")
                except EOFError:
                    reply = ""
        if not reply:
            raise MCPError("The user refused the sampling request.", -1)
        return SamplingResult("assistant", Text(reply), "human", "endTurn")

    async def _fill_in(self, request: ElicitRequest) -> ElicitResult:
        schema = request.requested_schema or {}
        fields = schema.get("properties", {})
        if request.mode == "url":
            say(f"Open this page if you trust it, then confirm: {request.url}")
        if not fields:
            return ElicitResult("accept" if await _agrees("Accept?") else "decline")
        say("(Type !decline to refuse.)")
        content = {}
        for name, field in fields.items():
            value = await _read_field(name, field, required=name in schema.get("required", []))
            if value is _DECLINED:
                return ElicitResult("decline")
            if value is not None:
                content[name] = value
        return ElicitResult("accept", content)


_DECLINED = object()


async def _agrees(question: str) -> bool:
    return (await _read_line(f"{question} [y/N]")).lower() in ("y", "yes")


async def _read_field(name: str, schema: dict[str, Any], *, required: bool) -> Any:
    if schema.get("description"):
        say(f"  {schema['description']}")
    default = (
        f" [{schema['default']}]" if "default" in schema else "" if required else " [optional]"
    )
    kind = "yes or no" if schema.get("type") == "boolean" else describe(schema)
    while True:
        text = await _read_line(f"{schema.get('title') or name} ({kind}){default}")
        if text == "!decline":
            return _DECLINED
        if not text and default:
            return schema.get("default")
        value = from_text(text, schema)
        try:
            problems = SchemaCheck(schema).problems(value) if text else ["An answer is needed."]
        except ValueError:
            problems = []
        if not problems:
            return value
        say(f"  {' '.join(problems)}")


async def _read_line(label: str) -> str:
    return (await read_line(f"{label}: ")).strip()


async def read_line(prompt: str) -> str:
    """On a daemon thread, so that a question nobody answers does not keep the program alive."""
    click.echo(printable(prompt), nl=False, err=True)
    line: Future[bytes] = Future()
    # Unbuffered, since a thread that holds the buffer's lock would crash the interpreter's exit.
    source = open(sys.stdin.fileno(), "rb", buffering=0, closefd=False)  # noqa: ASYNC230, SIM115

    def read() -> None:
        # A question that is withdrawn must leave the next line for whoever asks next.
        while os.name == "posix" and not line.cancelled():
            if select.select([source], [], [], _GLANCE_SECONDS)[0]:
                break
        if line.set_running_or_notify_cancel():
            line.set_result(source.readline())

    threading.Thread(target=read, daemon=True).start()
    typed = await asyncio.wrap_future(line)
    if not typed:
        raise EOFError
    if not sys.stdin.isatty():
        click.echo(err=True)
    return typed.decode(sys.stdin.encoding, "replace").rstrip("\r\n")
