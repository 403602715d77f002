"""The sections of a configuration, each for one key. `model` puts them together."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct, field, structs

from mcpyard.transport.http.asgi import is_loopback
from mcpyard.wire.errors import ConfigError

Seconds = Annotated[float, Meta(gt=0, le=365 * 24 * 3600)]
Patterns = Annotated[list[Annotated[str, Meta(max_length=1024)]], Meta(max_length=4096)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Count = Annotated[int, Meta(ge=1)]
# Only those with public keys. With a shared secret, whoever can check a token can also make one.
Algorithm = Literal[
    "RS256",
    "RS384",
    "RS512",
    "PS256",
    "PS384",
    "PS512",
    "ES256",
    "ES384",
    "ES512",
    "EdDSA",
    "Ed25519",
]
EVERYTHING = "*"

_SCOPE = re.compile(r"[!#-\[\]-~]+")
Grant = Literal["authorization_code", "client_credentials"]
DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"


def about(description: str) -> Meta:
    """Editors show the description, by way of the JSON Schema."""
    return Meta(description=description)


class ModelEntry(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """A language model."""

    model: Annotated[str, Meta(description="The provider's name for the model.")] = ""
    api: Annotated[
        Literal["openai", "anthropic"], Meta(description="The API that the endpoint speaks.")
    ] = "openai"
    base_url: Annotated[str | None, Meta(description="Default: the provider's own.")] = None
    api_key: Annotated[str | None, Meta(description="Best given as ${VARIABLE}.")] = None
    headers: Annotated[dict[str, str], Meta(description="HTTP headers for every request.")] = {}
    max_output_tokens: Annotated[
        _Count | None, Meta(description="The most tokens in one reply.")
    ] = None
    temperature: Annotated[
        Annotated[float, Meta(ge=0, le=2)] | None, Meta(description="Default: the provider's.")
    ] = None
    images: Annotated[bool, Meta(description="It can be shown pictures.")] = True
    timeout: Annotated[Seconds, Meta(description="Seconds that it may stay silent.")] = 300
    retries: Annotated[
        int, Meta(ge=0, le=20, description="Further attempts after a rate limit or an outage.")
    ] = 2
    sampling: Annotated[
        bool, Meta(description="A server's preferences may choose it, in any agent's run.")
    ] = True
    cost: Annotated[_Share, Meta(description="From 0 to 1, for those preferences.")] = 0.5
    speed: Annotated[_Share, Meta(description="From 0 to 1, for those preferences.")] = 0.5
    intelligence: Annotated[_Share, Meta(description="From 0 to 1, for those preferences.")] = 0.5


class AgentEntry(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """A model with instructions, tools and limits, or the address of an outside agent."""

    description: Annotated[
        str | None, Meta(description="What it is good for, as its callers are told.")
    ] = None
    model: Annotated[str | None, Meta(description="A key of `models`.")] = None
    instructions: Annotated[str, Meta(description="The system prompt.")] = ""
    bundle: Annotated[str | None, Meta(description="What it may use. Default: nothing.")] = None
    resources: Annotated[list[str], Meta(description="URIs to attach to every job.")] = []
    url: Annotated[str | None, Meta(description="An outside A2A agent, or its card.")] = None
    headers: Annotated[dict[str, str], Meta(description="HTTP headers for that agent.")] = {}
    max_steps: Annotated[_Count, Meta(description="Model turns, its delegates' included.")] = 50
    max_tokens: Annotated[
        _Count, Meta(description="Tokens read and written, its delegates' included.")
    ] = 1_000_000
    max_seconds: Annotated[Seconds, Meta(description="Seconds that a run may take.")] = 1800
    max_depth: Annotated[
        int, Meta(ge=0, le=16, description="Levels of delegation below its runs.")
    ] = 3
    concurrency: Annotated[_Count, Meta(description="Runs at once. Others wait their turn.")] = 4
    preview_bytes: Annotated[
        int, Meta(ge=1024, description="A larger result is replaced by a preview.")
    ] = 32 * 1024
    search_above: Annotated[
        int, Meta(ge=0, description="With more tools than this, the model searches them.")
    ] = 40
    sampling: Annotated[
        Literal["ask", "allow", "deny"], Meta(description="What to do when a server asks a model.")
    ] = "ask"

    def contradiction(self, models: dict[str, ModelEntry]) -> str | None:
        if bool(self.model) == bool(self.url):
            return 'it needs exactly one of "model" and "url".'
        if self.url and (self.bundle or self.instructions or self.resources):
            return 'an outside agent takes no "bundle", "instructions" or "resources".'
        if self.model and self.model not in models:
            known = f"The models are: {', '.join(models)}." if models else 'Add it to "models".'
            return f'there is no model "{self.model}". {known}'
        if self.model and not models[self.model].model:
            return f'its model "{self.model}" needs the key "model", with the provider\'s name.'
        return None


class AuditSettings(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """The audit log."""

    enabled: Annotated[bool, Meta(description="Keep an audit log.")] = True
    strict: Annotated[
        bool, Meta(description="Commit a record before each call or change, or else refuse it.")
    ] = False
    max_argument_bytes: Annotated[
        int,
        Meta(ge=0, le=1024 * 1024, description="Longer arguments are shortened. 0 keeps none."),
    ] = 8192
    keep_days: Annotated[
        float, Meta(gt=0, le=36500, description="Records older than this are deleted.")
    ] = 90
    max_megabytes: Annotated[
        float, Meta(gt=0, le=1e9, description="Past this size, the oldest records are deleted.")
    ] = 1000


class AuthGrant(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """What a token gets if it meets all of `scope`, `group` and `subject` that are given."""

    scope: Annotated[str | None, Meta(description="A scope that the token has.")] = None
    group: Annotated[str | None, Meta(description="A group that its user is in.")] = None
    subject: Annotated[str | None, Meta(description="The one user that it is for.")] = None
    bundles: Annotated[list[str], Meta(description='What it may use; "*" is everything.')] = []
    admin: Annotated[bool, Meta(description="It may use the admin API.")] = False


class AuthSettings(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """The identity provider whose tokens the hub accepts."""

    issuer: Annotated[str, Meta(description="The provider's URL, exactly as in its tokens.")] = ""
    resource: Annotated[
        str | None, Meta(description="The URL of /mcp as clients know it. Default: the hub's own.")
    ] = None
    grants: Annotated[
        list[AuthGrant], Meta(description="What tokens may use. All that match add up.")
    ] = []
    audience: Annotated[
        str | None, Meta(description="Another `aud` that means this hub, beside its URL.")
    ] = None
    scopes: Annotated[
        list[str] | None,
        Meta(description="What clients should ask for. Default: those of grants without admin."),
    ] = None
    subject_claim: Annotated[str, Meta(description="The claim that names the user.")] = "sub"
    groups_claim: Annotated[str, Meta(description="The claim that lists their groups.")] = "groups"
    jwks_url: Annotated[
        str | None, Meta(description="Where the provider's keys are. Default: discovered.")
    ] = None
    algorithms: Annotated[
        list[Algorithm] | None, Meta(description="The signatures to accept. Default: all of these.")
    ] = None

    def __post_init__(self) -> None:
        scopes = [*(self.scopes or ()), *(g.scope for g in self.grants if g.scope is not None)]
        fault = fault_in(self.issuer, self.resource, self.jwks_url, scopes) or self._grants_fault()
        if fault:
            raise ConfigError(f'In "auth", {fault}')

    def _grants_fault(self) -> str | None:
        if not self.grants:
            return '"grants" must say who may use what, as in [{"group": "a", "bundles": ["*"]}].'
        if self.algorithms == []:
            return '"algorithms" is empty, so no token could pass. Leave it out to accept all.'
        for number, grant in enumerate(self.grants):
            if not (grant.scope or grant.group or grant.subject):
                return f'"grants[{number}]" needs a "scope", a "group" or a "subject".'
        return None


def fault_in(
    issuer: str, resource: str | None, jwks_url: str | None, scopes: Iterable[str]
) -> str | None:
    for what, url in (("the issuer", issuer), ("the address of the keys", jwks_url)):
        if url is not None and not _is_url(url, must_be_secure=True):
            return f"{what} must be an https:// URL, or http:// on loopback."
    if resource is not None and not (
        _is_url(resource) and urlsplit(resource).path.endswith("/mcp")
    ):
        return 'the resource must be the whole URL of /mcp, as in "https://mcp.example.com/mcp".'
    if any(not _SCOPE.fullmatch(scope) for scope in scopes):
        return "each scope must be one word of ASCII, without quotes."
    return None


def _is_url(text: str, *, must_be_secure: bool = False) -> bool:
    try:
        url = urlsplit(text)
        is_plain = url.hostname and url.port != 0 and not (url.username or url.fragment)
    except ValueError:
        return False
    may_be_http = not must_be_secure or is_loopback(url.hostname or "")
    schemes = ("https", "http") if may_be_http else ("https",)
    return bool(is_plain and url.scheme in schemes and _SCOPE.fullmatch(text))


class MonitorSettings(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """What is kept of the traffic, and where it is reported."""

    capture: Annotated[
        bool, Meta(description="Keep recent messages in memory, for the inspector and `trace`.")
    ] = True
    capture_megabytes: Annotated[
        int, Meta(ge=1, le=4096, description="The memory that captured messages may take.")
    ] = 32
    otlp_endpoint: Annotated[
        Annotated[str, Meta(pattern=r"^https?://\S+$")] | None,
        Meta(description="The address of an OpenTelemetry collector that takes OTLP over HTTP."),
    ] = None


class OAuthSettings(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """How the hub signs in to a remote server."""

    client_id: Annotated[
        str | None, Meta(description="Of a registered client. Default: the hub registers itself.")
    ] = None
    client_secret: Annotated[str | None, Meta(description="That client's secret.")] = None
    private_key: Annotated[
        str | None, Meta(description="That client's RSA or EC key as PEM, such as ${file:key.pem}.")
    ] = None
    key_id: Annotated[str | None, Meta(description="The issuer's name for that key.")] = None
    client_metadata_url: Annotated[
        str | None, Meta(description="Where you publish a client ID metadata document.")
    ] = None
    issuer: Annotated[
        str | None, Meta(description="The only authorization server to use. Default: the server's.")
    ] = None
    scopes: Annotated[
        list[str], Meta(description="The scopes to ask for. Default: those that the server names.")
    ] = []
    grant: Annotated[
        Grant, Meta(description="With client_credentials the hub signs in as itself, unattended.")
    ] = "authorization_code"
    redirect_uri: Annotated[
        str | None, Meta(description="Where the browser is sent. Default: a free port on loopback.")
    ] = None

    def expanded(self, expand: Callable[[str, str], str]) -> dict[str, str]:
        """The settings that are given, by their Python names. `expand` gets a text and its key."""
        given = {}
        for key in structs.fields(self):
            value = getattr(self, key.name)
            if text := " ".join(value) if isinstance(value, list) else value:
                given[key.name] = expand(text, f"oauth.{key.encode_name}")
        return given


@lru_cache(maxsize=1024)
def searcher(expression: str) -> Callable[[str], bool]:
    """Takes linear time whatever the text, which Python's own expressions do not."""
    from jsonschema_rs import RegexOptions, validator_for

    try:
        return validator_for({"pattern": expression}, pattern_options=RegexOptions()).is_valid
    except ValueError:
        raise ValueError(
            '"matches" must be a regular expression, without lookaround or backreferences'
        ) from None


class Condition(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """Tests of one argument, which must all hold."""

    one_of: Annotated[list[Any] | None, about("It equals one of these values.")] = None
    matches: Annotated[str | None, about("This regular expression is found in it.")] = None
    under: Annotated[str | None, about("It is this path, or a path below it.")] = None
    at_least: Annotated[float | None, about("It is this number or more.")] = None
    at_most: Annotated[float | None, about("It is this number or less.")] = None

    def __post_init__(self) -> None:
        tests = (self.one_of, self.matches, self.under, self.at_least, self.at_most)
        if all(test is None for test in tests):
            raise ValueError('it needs "oneOf", "matches", "under", "atLeast" or "atMost"')
        if self.matches is not None:
            searcher(self.matches)
        if any("${" in text for text in (self.under or "", self.matches or "")):
            raise ValueError("variables are not expanded in a rule; write the value itself")
        if (self.under or "").startswith("~"):
            raise ValueError('"under" is compared as text, so write the folder in place of ~')


class Rule(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """What happens to the requests that fit all of its other keys."""

    match: Annotated[str, Meta(max_length=1024), about("A pattern of SERVER__NAME or SERVER__URI.")]
    action: Annotated[Literal["allow", "deny", "ask"], about("What happens to the request.")]
    principals: Annotated[Patterns, about("Patterns of whom it is for. Default: all.")] = field(
        default_factory=lambda: ["*"]
    )
    when: Annotated[dict[str, Condition], about("Conditions, by the argument's name.")] = {}
    admin: Annotated[bool, about('With "ask", only an administrator can approve.')] = False
    reason: Annotated[str | None, about("Shown to the caller and to the approver.")] = None

    def __post_init__(self) -> None:
        if self.admin and self.action != "ask":
            raise ValueError('"admin" goes only with the action "ask"')
        if not self.principals:
            raise ValueError('"principals" is empty; leave it out to mean everyone')


class RateLimit(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """How many tool calls, reads and prompts each principal may make."""

    calls: Annotated[int, Meta(ge=1), about("The number of calls.")]
    seconds: Annotated[float, Meta(gt=0), about("The time in which they may be made.")] = 60


class ApprovalSettings(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """Calls that a rule holds for approval."""

    wait: Annotated[
        float,
        Meta(ge=0, le=86_400),
        about("Seconds that a call waits before it is told to retry."),
    ] = 50
    expiry: Annotated[
        float,
        Meta(gt=0, le=604_800),
        about("Seconds for which a request, or its approval, holds."),
    ] = 900


class RegistrySettings(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """The hub's catalogue of available servers."""

    public_reads: Annotated[bool, Meta(description="Reading the registry needs no token.")] = False


class Sandbox(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """What a stdio server may reach. Relative paths start at its working directory."""

    read: Annotated[list[str], Meta(description="Files and folders that it may read.")] = []
    write: Annotated[list[str], Meta(description="Files and folders that it may also change.")] = []
    network: Annotated[bool, Meta(description="It may use this machine's network.")] = False
    max_memory_mb: Annotated[
        Annotated[int, Meta(ge=16, le=1 << 24)] | None,
        Meta(description="The most memory, in MiB, for all its processes and temporary files."),
    ] = None
    max_processes: Annotated[
        Annotated[int, Meta(ge=1, le=1 << 20)] | None,
        Meta(description="The most processes and threads at once."),
    ] = None


class SearchSettings(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """How tools are found by meaning."""

    model: Annotated[
        str | None,
        Meta(description="An ONNX embedding model on Hugging Face, or the model at baseUrl."),
    ] = None
    folder: Annotated[
        str | None, Meta(description="A folder that holds an ONNX model and its tokenizer.json.")
    ] = None
    base_url: Annotated[
        str | None, Meta(description="An OpenAI-compatible API, up to /embeddings.")
    ] = None
    api_key: Annotated[str | None, Meta(description="The bearer token for baseUrl.")] = None
    keywords_only: Annotated[bool, Meta(description="Use no model, and download nothing.")] = False

    def contradiction(self) -> str | None:
        if self.folder and (self.model or self.base_url):
            return '"folder" goes with neither "model" nor "baseUrl". Keep one source.'
        if self.base_url and not self.model:
            return '"baseUrl" needs the name of a "model" that is served there.'
        if self.api_key and not self.base_url:
            return '"apiKey" is for a "baseUrl". A private model on Hugging Face takes HF_TOKEN.'
        return None
