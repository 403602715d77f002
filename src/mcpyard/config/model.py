"""What a configuration can say. Variables are still unexpanded here."""

import re
import zlib
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from mcpyard.config.agents import AgentEntry, ModelEntry
from mcpyard.config.audit import AuditSettings
from mcpyard.config.auth import AuthSettings
from mcpyard.config.fields import Patterns, Seconds, about
from mcpyard.config.monitor import MonitorSettings
from mcpyard.config.oauth import OAuthSettings
from mcpyard.config.policy import ApprovalSettings, RateLimit, Rule
from mcpyard.config.registry import RegistrySettings
from mcpyard.config.sandbox import Sandbox
from mcpyard.config.search import SearchSettings
from mcpyard.core.faults import Invalid, NotFound
from mcpyard.core.parking import QUESTION_TIMEOUT
from mcpyard.transport.dialing import START_TIMEOUT

_ILLEGAL = re.compile(r"[^A-Za-z0-9_-]+")


def legal(name: str) -> str:
    """With only the characters that every client and model provider accepts in a name."""
    return _ILLEGAL.sub("_", name)


class ToolOverride(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """Changes to one tool."""

    name: Annotated[str | None, about("Replaces the tool's own name. The prefix stays.")] = None
    description: Annotated[str | None, about("Replaces the tool's description.")] = None
    hint: Annotated[str | None, about("Appended to the tool's description.")] = None
    disabled: Annotated[bool, about("The tool is neither listed nor callable.")] = False


class ServerEntry(Struct, rename="camel", omit_defaults=True, kw_only=True):
    """One server: a command, a URL, or one that is built in."""

    command: Annotated[str | None, about("The program to run, without its arguments.")] = None
    args: Annotated[list[str], about("The program's arguments.")] = []
    env: Annotated[dict[str, str], about("Environment variables for the program.")] = {}
    env_file: Annotated[str | None, about("A .env file with more variables.")] = None
    cwd: Annotated[str | None, about("Where the program runs. Default: the project.")] = None
    url: Annotated[str | None, about("The http(s) address of a remote server.")] = None
    headers: Annotated[dict[str, str], about("HTTP headers for every request.")] = {}
    type: Annotated[
        Literal["stdio", "http", "sse"] | None, about("The transport. Default: detected.")
    ] = None
    oauth: Annotated[OAuthSettings | None, about("How the hub signs in to the server.")] = None
    sandbox: Annotated[Sandbox | None, about("Confine the program to what is named.")] = None
    builtin: Annotated[Literal["system", "agents"] | None, about("A server inside the hub.")] = None
    disabled: Annotated[bool, about("The server is neither started nor listed.")] = False
    prefix: Annotated[
        str | None, about('Goes before tool and prompt names; "" for none. Default: the key.')
    ] = None
    protocol: Annotated[str | None, about("The MCP revision to speak. Default: detected.")] = None
    roots: Annotated[list[str], about("Folders or URIs to offer the server as roots.")] = []
    shared: Annotated[bool, about("One process serves every user and project.")] = False
    start_timeout: Annotated[Seconds, about("Seconds that the server has to start.")] = (
        START_TIMEOUT
    )
    call_timeout: Annotated[Seconds, about("Seconds that a call may go without progress.")] = 600
    question_timeout: Annotated[Seconds, about("Seconds that a question waits for an answer.")] = (
        QUESTION_TIMEOUT
    )
    idle_timeout: Annotated[Seconds, about("Seconds without use before the server stops.")] = 900
    keep_alive: Annotated[bool, about("The server is never stopped for being idle.")] = False
    health_interval: Annotated[Seconds, about("Seconds between checks of a running server.")] = 30
    max_calls: Annotated[int, Meta(ge=1), about("The most calls in flight at once.")] = 128
    validate: Annotated[bool, about("Check arguments against each tool's schema.")] = True
    pin: Annotated[bool, about("A new or changed definition is withheld until accepted.")] = False
    elicitation: Annotated[bool, about("The server may ask the user questions.")] = True
    sampling: Annotated[bool, about("The server may ask for a model's answer.")] = True
    sampling_model: Annotated[
        str | None, about("The model that answers for clients that cannot sample.")
    ] = None
    include_tools: Annotated[list[str] | None, about("If given, no other tool is offered.")] = None
    tools: Annotated[dict[str, ToolOverride], about("Changes to tools, by their own names.")] = {}


class ClientProfile(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """How the hub fits itself to the clients whose name matches a pattern."""

    schemas: Annotated[
        Literal["original", "plain", "gemini"], about("The form in which tool schemas are listed.")
    ] = "original"
    preview_bytes: Annotated[
        Annotated[int, Meta(ge=1024)] | None, about("A larger result is replaced by a preview.")
    ] = None
    handle_after: Annotated[
        Seconds | None, about("Seconds after which a running call returns a handle.")
    ] = None
    resources_as_tools: Annotated[bool, about("Also offer resources through tools.")] = False
    prompts_as_tools: Annotated[bool, about("Also offer prompts through tools.")] = False


NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$"
BundleName = Annotated[str, Meta(pattern=NAME_PATTERN)]


class BundleEntry(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """A named set of tools, prompts and resources. Patterns match SERVER__NAME or SERVER__URI."""

    description: Annotated[str | None, about("What the bundle is for.")] = None
    include: Annotated[Patterns, about("Patterns of what it has.")] = []
    bundles: Annotated[Patterns, about("Other bundles, whose contents it has too.")] = []
    exclude: Annotated[Patterns, about("Patterns of what it never has.")] = []
    search: Annotated[bool, about("List find_tools and call_tool in place of its tools.")] = False
    pinned: Annotated[Patterns, about("Patterns of tools to list beside find_tools.")] = []


class Settings(Struct, rename="camel", omit_defaults=True, kw_only=True):
    """The keys that may stand beside `mcpServers`."""

    max_name_length: Annotated[
        int, Meta(ge=24, le=128), about("Longer tool and prompt names are shortened.")
    ] = 48
    session_timeout: Annotated[Seconds, about("Seconds before an unused session expires.")] = 3600
    clients: Annotated[
        dict[str, ClientProfile],
        about("Profiles by client name pattern. The first match applies."),
    ] = {}
    bundles: Annotated[dict[BundleName, BundleEntry], about("The bundles, by name.")] = {}
    policy: Annotated[list[Rule], about("Rules. The first that fits a request decides.")] = []
    middleware: Annotated[
        list[str], about('Your own Python middleware, as "./file.py:name" or "module:name".')
    ] = []
    rate_limits: Annotated[
        dict[str, RateLimit], about("Limits by principal pattern. The first match applies.")
    ] = {}
    approvals: Annotated[ApprovalSettings, about("How long approvals wait and last.")] = (
        msgspec.field(default_factory=ApprovalSettings)
    )
    search: Annotated[SearchSettings, about("How tools are found by meaning.")] = msgspec.field(
        default_factory=SearchSettings
    )
    registry: Annotated[RegistrySettings, about("The catalogue of available servers.")] = (
        msgspec.field(default_factory=RegistrySettings)
    )
    auth: Annotated[AuthSettings | None, about("Accept an identity provider's tokens.")] = None
    audit: Annotated[AuditSettings, about("The audit log.")] = msgspec.field(
        default_factory=AuditSettings
    )
    monitor: Annotated[MonitorSettings, about("Traffic capture, metrics and tracing.")] = (
        msgspec.field(default_factory=MonitorSettings)
    )
    models: Annotated[dict[str, ModelEntry], about("Language models, by name.")] = {}
    agents: Annotated[dict[BundleName, AgentEntry], about("The agents, by name.")] = {}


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


def agent_fault(config: Config, name: str) -> str | None:
    """Only that agent is out of use, and its bundle may yet come from the database."""
    settings = config.settings
    entry = settings.agents[name]
    fault = entry.contradiction(settings.models)
    if entry.bundle and entry.bundle not in settings.bundles:
        fault = fault or f'there is no bundle "{entry.bundle}". Define it under "bundles".'
    return fault and f'{config.path}: agent "{name}": {fault}'


def usable_agent(config: Config, name: str) -> AgentEntry:
    agents = config.settings.agents
    if name not in agents:
        remedy = f"The agents are: {', '.join(agents)}." if agents else 'Define it under "agents".'
        raise NotFound(f"There is no agent {name[:64]!r}. {remedy}")
    if fault := agent_fault(config, name):
        raise Invalid("", fault)
    return agents[name]


def default_prefix(key: str) -> str:
    """A key with letters that names cannot hold gets a digest, so that it stays distinct."""
    prefix = legal(key).strip("_")
    if prefix and key.isascii():
        return prefix
    return f"{prefix or 'server'}_{zlib.crc32(key.encode()) & 0xFFFFFF:06x}"


def default_config() -> Config:
    return Config(servers={"system": ServerEntry(builtin="system")})
