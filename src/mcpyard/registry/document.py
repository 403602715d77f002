"""The parts of a `server.json` that the registry reads. The rest is stored as it came."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from mcpyard.config.model import BundleEntry, BundleName

BUNDLE_KEY = "mcpyard/bundle"
PUBLISHER_KEY = "io.modelcontextprotocol.registry/publisher-provided"
OFFICIAL_KEY = "io.modelcontextprotocol.registry/official"

_Short = Annotated[str, Meta(min_length=1, max_length=100)]
_Given = Annotated[str, Meta(min_length=1)]


class Input(Struct, rename="camel", kw_only=True):
    description: str = ""
    is_required: bool = False
    is_secret: bool = False
    format: Literal["string", "number", "boolean", "filepath"] = "string"
    value: str | None = None
    default: str | None = None
    placeholder: str = ""
    choices: list[str] = []


class Templated(Input, kw_only=True):
    variables: dict[str, Input] = {}


class Pair(Templated, kw_only=True):
    """An environment variable or a header."""

    name: _Given


class Argument(Templated, kw_only=True):
    type: Literal["positional", "named"]
    name: str = ""
    value_hint: str = ""
    is_repeated: bool = False


class Transport(Struct):
    type: Literal["stdio", "streamable-http", "sse"]
    url: str = ""
    headers: list[Pair] = []
    variables: dict[str, Input] = {}


class Package(Struct, rename="camel"):
    registry_type: _Given
    identifier: _Given
    transport: Transport
    version: str = ""
    registry_base_url: str = ""
    file_sha256: str = ""
    runtime_hint: str = ""
    runtime_arguments: list[Argument] = []
    package_arguments: list[Argument] = []
    environment_variables: list[Pair] = []


class Repository(Struct):
    url: str = ""
    source: str = ""
    id: str = ""
    subfolder: str = ""


class EntryIcon(Struct, rename="camel"):
    src: Annotated[str, Meta(max_length=255)]
    mime_type: Literal["image/png", "image/jpeg", "image/jpg", "image/svg+xml", "image/webp"] = (
        "image/png"
    )
    sizes: list[Annotated[str, Meta(pattern=r"^(any|[0-9]+x[0-9]+)$")]] = []
    theme: Literal["light", "dark"] | None = None


class Member(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A server that a published bundle needs."""

    name: str
    version: str
    via: str | None = None


class PublishedBundle(Struct, forbid_unknown_fields=True):
    """`bundles` has the one called `name`, and those that it includes."""

    name: BundleName
    bundles: Annotated[dict[BundleName, BundleEntry], Meta(max_length=100)]
    servers: Annotated[dict[BundleName, Member], Meta(max_length=200)]


class Extensions(Struct):
    publisher: dict[str, Any] = field(default_factory=dict, name=PUBLISHER_KEY)
    bundle: PublishedBundle | None = field(default=None, name=BUNDLE_KEY)


class ServerJson(Struct, rename="camel"):
    """A server's description, as its publisher wrote it."""

    name: Annotated[str, Meta(max_length=200)]
    description: _Short
    version: Annotated[str, Meta(min_length=1, max_length=255)]
    title: _Short | None = None
    website_url: str = ""
    repository: Repository | None = None
    icons: list[EntryIcon] = []
    packages: list[Package] = []
    remotes: list[Transport] = []
    meta: Extensions = field(default_factory=Extensions, name="_meta")

    @property
    def substance(self) -> object:
        """What decides what runs, and so never changes within a version."""
        return self.packages, self.remotes, self.meta.bundle
