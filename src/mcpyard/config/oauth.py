"""A server's `oauth` key."""

from collections.abc import Callable
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

Grant = Literal["authorization_code", "client_credentials"]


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
