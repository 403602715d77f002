"""Reading a request's bearer token, and refusing one in the words of RFC 6750."""

from mcpyard.transport.http.asgi import HttpError, Request
from mcpyard.wire.jsonrpc import RequestId


def bearer_token(request: Request) -> str | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


class AccessDenied(HttpError):
    """A refusal of the caller, and not of what was sent. `hints` are a challenge's parameters."""

    def __init__(
        self, status: int, reason: str, request_id: RequestId | None = None, /, **hints: str | None
    ) -> None:
        self.hints = hints
        pairs = [f'{name}="{_quoted(value)}"' for name, value in hints.items() if value]
        challenge = "Bearer " + ", ".join(['realm="mcpyard"', *pairs])
        super().__init__(status, reason, request_id, [(b"www-authenticate", challenge.encode())])


def _quoted(text: str) -> str:
    return "".join(c for c in text if " " <= c <= "~" and c not in '"\\')


def invalid_token(reason: str) -> AccessDenied:
    return AccessDenied(401, reason, error="invalid_token")


def insufficient(reason: str, scope: str | None = None) -> AccessDenied:
    return AccessDenied(403, reason, error="insufficient_scope", scope=scope)
