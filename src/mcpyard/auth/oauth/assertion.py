"""Proving who the client is with a JWT that its private key signs (RFC 7523)."""

import secrets
import time

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from joserfc import jwk, jwt

from mcpyard.wire.errors import ConfigError
from mcpyard.wire.fields import present

_LIFE_SECONDS = 300
_CURVES = {"secp256r1": "ES256", "secp384r1": "ES384", "secp521r1": "ES512"}


def assertion(client_id: str, issuer: str, pem: str, key_id: str | None) -> dict[str, str]:
    """The fields for a token request. Only `issuer` will accept them."""
    algorithm = _algorithm(pem)
    key = (jwk.RSAKey if algorithm == "RS256" else jwk.ECKey).import_key(pem)
    now = int(time.time())
    claims = {"iss": client_id, "sub": client_id, "aud": issuer, "jti": secrets.token_urlsafe(16)}
    times = {"iat": now, "exp": now + _LIFE_SECONDS}
    signed = jwt.encode(present(alg=algorithm, kid=key_id), {**claims, **times}, key, [algorithm])
    return {
        "client_assertion_type": "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
        "client_assertion": signed,
    }


def _algorithm(pem: str) -> str:
    try:
        key = load_pem_private_key(pem.encode(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if isinstance(key, rsa.RSAPrivateKey):
        return "RS256"
    if isinstance(key, ec.EllipticCurvePrivateKey) and key.curve.name in _CURVES:
        return _CURVES[key.curve.name]
    raise ConfigError(
        "The private key must be the text of a PEM file with an RSA or EC key and no passphrase."
    )
