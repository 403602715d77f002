"""What is learnt and granted in a login. `Login` is a stored format."""

from msgspec import Struct

from mcpyard.transport.authorizing import Zone


class Metadata(Struct, omit_defaults=True):
    """An authorization server's metadata (RFC 8414)."""

    issuer: str
    token_endpoint: str
    authorization_endpoint: str | None = None
    registration_endpoint: str | None = None
    revocation_endpoint: str | None = None
    scopes_supported: list[str] | None = None
    code_challenge_methods_supported: list[str] | None = None
    token_endpoint_auth_methods_supported: list[str] | None = None
    client_id_metadata_document_supported: bool | None = None
    authorization_response_iss_parameter_supported: bool | None = None


class Authority(Struct, omit_defaults=True):
    """Who gives out tokens for one server."""

    metadata: Metadata
    resource: str
    fenced_by: str  # The origin that the user chose, and where it was found.
    zone: Zone
    default_scopes: list[str] = []
    is_guessed: bool = False  # Nothing is published, so the endpoints are the customary ones.


class Registration(Struct, omit_defaults=True):
    """Who we are to one issuer. A secret that the user configured is not copied here."""

    client_id: str
    client_secret: str | None = None
    token_endpoint_auth_method: str | None = None


class Login(Struct, omit_defaults=True):
    authority: Authority
    client: Registration
    scopes: list[str]  # Those that were asked for.
    is_unattended: bool = False  # Of the client itself, which can always get another token.
    settings: str = ""  # A digest of the options that it was made with.
    access_token: str | None = None  # None once the issuer has ended the login.
    refresh_token: str | None = None
    expires_at: float | None = None  # Seconds since the epoch.
    renew_at: float | None = None
