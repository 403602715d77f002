"""What a configuration can say. Variables are still unexpanded here."""

import re
import zlib
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from mcpyard.core.parking import QUESTION_TIMEOUT
from mcpyard.transport.dialing import START_TIMEOUT

Seconds = Annotated[float, Meta(gt=0, le=365 * 24 * 3600)]

_ILLEGAL = re.compile(r"[^A-Za-z0-9_-]+")


def legal(name: str) -> str:
    """With only the characters that every client and model provider accepts in a name."""
    return _ILLEGAL.sub("_", name)


class ToolOverride(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    name: str | None = None  # Replaces the tool's own name; the prefix stays.
    description: str | None = None
    hint: str | None = None  # Appended to the description.
    disabled: bool = False


class ServerEntry(Struct, rename="camel", omit_defaults=True, kw_only=True):
    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    env_file: str | None = None
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    type: Literal["stdio", "http", "sse"] | None = None
    builtin: Literal["system"] | None = None
    disabled: bool = False
    prefix: str | None = None
    protocol: str | None = None
    roots: list[str] = []
    shared: bool = False
    start_timeout: Seconds = START_TIMEOUT
    call_timeout: Seconds = 600
    question_timeout: Seconds = QUESTION_TIMEOUT
    idle_timeout: Seconds = 900
    keep_alive: bool = False
    max_calls: Annotated[int, Meta(ge=1)] = 128
    validate: bool = True
    include_tools: list[str] | None = None  # If given, no other tool is offered.
    tools: dict[str, ToolOverride] = {}


class ClientProfile(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """How the hub fits itself to the clients whose name matches a pattern."""

    schemas: Literal["original", "plain", "gemini"] = "original"
    preview_bytes: Annotated[int, Meta(ge=1024)] | None = None
    handle_after: Seconds | None = None
    resources_as_tools: bool = False
    prompts_as_tools: bool = False


class Settings(Struct, rename="camel", omit_defaults=True, kw_only=True):
    """The keys that may stand beside `mcpServers`."""

    max_name_length: Annotated[int, Meta(ge=24, le=128)] = 48
    session_timeout: Seconds = 3600
    clients: dict[str, ClientProfile] = {}  # By pattern; the first that matches applies.


class Config(Struct, kw_only=True):
    servers: dict[str, ServerEntry]
    settings: Settings = msgspec.field(default_factory=Settings)
    path: Path | None = None  # None for the built-in default.
    warnings: list[str] = []

    @property
    def enabled(self) -> dict[str, ServerEntry]:
        return {key: entry for key, entry in self.servers.items() if not entry.disabled}

    def prefix_of(self, key: str) -> str:
        chosen = self.servers[key].prefix
        return default_prefix(key) if chosen is None else chosen


def default_prefix(key: str) -> str:
    """A key with letters that names cannot hold gets a digest, so that it stays distinct."""
    prefix = legal(key).strip("_")
    if prefix and key.isascii():
        return prefix
    return f"{prefix or 'server'}_{zlib.crc32(key.encode()) & 0xFFFFFF:06x}"


def default_config() -> Config:
    return Config(servers={"system": ServerEntry(builtin="system")})
