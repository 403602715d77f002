"""An identity provider on loopback, which approves whatever it is asked."""

import json
import os
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

from joserfc import jws, jwt
from joserfc.jwk import ECKey

OAUTH = "/.well-known/oauth-authorization-server/realm"
OPENID = "/realm/.well-known/openid-configuration"


def new_key():
    return ECKey.generate_key("P-256", auto_kid=True)


class Provider(ThreadingHTTPServer):
    def __init__(self, metadata_path=OAUTH):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.origin}/realm"
        self.metadata_path = metadata_path
        self.keys = [new_key()]
        self.odd_keys = [{"kty": "new"}, {"kty": "RSA"}, 7]
        self.is_down = False
        self.requests = Counter()
        self.codes = {}
        self.grants = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()

    def token(self, aud, *, key=None, alg="ES256", header=None, seconds=600, **claims):
        """A claim that is None is left out."""
        key = key or self.keys[-1]
        usual = {"iss": self.url, "sub": "ana", "aud": aud, "exp": time.time() + seconds}
        claims = {name: value for name, value in (usual | claims).items() if value is not None}
        registry = jws.JWSRegistry(algorithms=[alg], strict_check_header=False)
        header = {"alg": alg, "typ": "at+jwt", **({"kid": key.kid} if header is None else header)}
        return jwt.encode(header, claims, key, registry=registry)

    def answer(self, path, fields):
        if path == self.metadata_path:
            return {
                "issuer": self.url,
                "jwks_uri": f"{self.origin}/keys",
                "authorization_endpoint": f"{self.origin}/authorize",
                "token_endpoint": f"{self.origin}/token",
                "registration_endpoint": f"{self.origin}/register",
                "response_types_supported": ["code"],
                "code_challenge_methods_supported": ["S256"],
            }
        if path == "/keys":
            return {"keys": [*self.odd_keys, *(key.as_dict(private=False) for key in self.keys)]}
        if path == "/register":
            return fields | {"client_id": "client", "token_endpoint_auth_method": "none"}
        if path == "/token":
            asked = self.codes.pop(fields["code"]) if "code" in fields else fields
            self.grants.append((asked["resource"], asked.get("scope")))
            token = self.token(asked["resource"], scope=asked.get("scope"))
            return {"access_token": token, "token_type": "Bearer", "expires_in": 600}
        return None


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, provider = urlsplit(self.path), self.server
        provider.requests[url.path] += 1
        body = self.rfile.read(int(self.headers["content-length"] or 0)).decode()
        fields = json.loads(body) if body.startswith("{") else dict(parse_qsl(body or url.query))
        if url.path == "/authorize":
            provider.codes[code := os.urandom(8).hex()] = fields
            query = urlencode({"code": code, "state": fields["state"]})
            self._send(302, None, Location=f"{fields['redirect_uri']}?{query}")
        elif provider.is_down:
            self._send(500, None)
        else:
            answer = provider.answer(url.path, fields)
            self._send(404 if answer is None else 201 if url.path == "/register" else 200, answer)

    do_POST = do_GET  # noqa: N815

    def _send(self, status, answer, **headers):
        body = json.dumps(answer).encode()
        self.send_response(status)
        for header in {
            "Content-Type": "application/json",
            "Content-Length": len(body),
            **headers,
        }.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass
