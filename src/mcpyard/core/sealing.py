"""State and ids that travel through the client: sealed to it, and marked with their replica."""

import base64
import hashlib
import hmac
import os
import re
import time

from mcpyard.core.call import Call
from mcpyard.wire.errors import INVALID_PARAMS, MCPError
from mcpyard.wire.fields import encode_sorted, plain

_TAG_BYTES = 32
_EXPIRY_BYTES = 8
_MARK = "hub-"
_REPLICA_ID = re.compile(rf"{_MARK}[0-9a-f]{{12}}-".encode())


def invalid_state() -> MCPError:
    return MCPError(
        "This requestState has expired, was already used, or belongs to another caller or "
        "request. Make the request again without it.",
        INVALID_PARAMS,
    )


def binding_of(call: Call) -> bytes:
    """Equal for the rounds of one request, however the client orders or spaces its JSON."""
    params = {key: value for key, value in plain(call.params).items() if value not in (None, {})}
    return hashlib.sha256(encode_sorted([call.caller.principal, call.method, params])).digest()


class Sealer:
    """A seal is an HMAC over the content, an expiry, the principal and the request.

    It hides nothing, so put nothing inside that the client may not read.
    """

    def __init__(self, secret: str | bytes | None = None) -> None:
        """Without a secret, seals are good only in this process."""
        self._key = secret.encode() if isinstance(secret, str) else secret or os.urandom(32)

    def seal(self, content: bytes, call: Call, lifetime: float) -> str:
        expiry = int((time.time() + lifetime) * 1000)
        return self._sign(expiry.to_bytes(_EXPIRY_BYTES) + content, call)

    def open(self, call: Call) -> bytes:
        """The content of the call's state."""
        state = call.state or ""
        try:
            body = base64.urlsafe_b64decode(state)[_TAG_BYTES:]
        except ValueError:
            raise invalid_state() from None
        # Texts are compared, since Base64 has several spellings of the same bytes.
        genuine = hmac.compare_digest(state, self._sign(body, call))
        if not genuine or int.from_bytes(body[:_EXPIRY_BYTES]) < time.time() * 1000:
            raise invalid_state()
        return body[_EXPIRY_BYTES:]

    def tag(self, text: str) -> str:
        """A short mark that only the holder of the key can put on the text."""
        return hmac.digest(self._key, b"tag" + text.encode(), "sha256")[:10].hex()

    def _sign(self, body: bytes, call: Call) -> str:
        tag = hmac.digest(self._key, binding_of(call) + body, "sha256")
        return base64.urlsafe_b64encode(tag + body).decode()


def new_replica_id() -> str:
    return f"{_MARK}{os.urandom(6).hex()}-"


def replica_id_in(data: bytes) -> str | None:
    found = _REPLICA_ID.search(data)
    return found[0].decode() if found else None


def without_replica_id(text: str) -> str:
    found = _REPLICA_ID.match(text.encode())
    return text[found.end() :] if found else text
