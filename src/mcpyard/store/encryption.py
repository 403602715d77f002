"""Encrypting logins and values for the database, with a key that is never in it."""

import os
import secrets
from contextlib import suppress
from typing import TYPE_CHECKING

from mcpyard.config.home import Home, kept_secret
from mcpyard.wire.errors import ConfigError

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

KEY_VARIABLE = "MCPYARD_CREDENTIALS_KEY"

_SHORTEST_KEY = 32
_FORMAT = b"\x01"
_NONCE_BYTES = 12


class Cipher:
    """AES-256-GCM. `place` binds a text to its row, so that it cannot be moved to another."""

    def __init__(self, home: Home) -> None:
        self._file = home.state / "credentials.key"
        self._given = os.environ.get(KEY_VARIABLE, "").strip()
        self.source = KEY_VARIABLE if self._given else str(self._file)

    @property
    def has_key(self) -> bool:
        return bool(self._given) or self._file.exists()

    def encrypt(self, text: str, place: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return _FORMAT + nonce + self._aes.encrypt(nonce, text.encode(), place)

    def decrypt(self, data: bytes, place: bytes) -> str | None:
        """None if it was not encrypted with this key, for this place."""
        from cryptography.exceptions import InvalidTag

        if self.has_key and data.startswith(_FORMAT):
            nonce, body = data[1 : 1 + _NONCE_BYTES], data[1 + _NONCE_BYTES :]
            with suppress(InvalidTag, ValueError):
                return self._aes.decrypt(nonce, body, place).decode()
        return None

    @property
    def _aes(self) -> "AESGCM":
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.kdf.hkdf import HKDF

        secret = os.fsencode(self._given) or self._kept()
        if len(secret) < _SHORTEST_KEY:
            raise ConfigError(
                f"{self.source} must hold at least {_SHORTEST_KEY} random characters, such as "
                "`openssl rand -base64 32` prints."
            )
        return AESGCM(HKDF(SHA256(), 32, None, b"mcpyard credentials").derive(secret))

    def _kept(self) -> bytes:
        try:
            return kept_secret(self._file, lambda: secrets.token_urlsafe(32))
        except OSError as error:
            reason = f"The encryption key cannot be kept in {self._file}: {error.strerror}."
            raise ConfigError(f"{reason} Set MCPYARD_HOME or {KEY_VARIABLE}.") from None
