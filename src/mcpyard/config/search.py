"""The `search` key: where embeddings come from."""

from typing import Annotated

from msgspec import Meta, Struct

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"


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
