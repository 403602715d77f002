"""The `models` and `agents` keys."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from mcpyard.config.fields import Seconds

_Share = Annotated[float, Meta(ge=0, le=1)]
_Count = Annotated[int, Meta(ge=1)]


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
