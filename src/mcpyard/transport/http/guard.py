"""Keeping web pages out: `Host` against DNS rebinding, `Origin` against cross-site requests."""

import ipaddress
from collections.abc import Iterable
from functools import lru_cache
from urllib.parse import urlsplit

from mcpyard.transport.http.asgi import HttpError, Request


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _host_of(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError:
        return ""
    return "" if "@" in parts.netloc else parts.hostname or ""


class SiteGuard:
    """Admits requests addressed to `localhost`, an IP address or an allowed name.

    Rebinding needs a name that the attacker owns, so an address is safe as a `Host`. As an
    `Origin` it is not: only loopback, the allowed names and our own origin pass.
    """

    def __init__(self, allowed_hosts: Iterable[str], remedy: str) -> None:
        self._given = {host if host == "*" else _host_of(f"//{host}") for host in allowed_hosts}
        self._allowed = self._given - {""}
        self._remedy = remedy
        self._fault = lru_cache(maxsize=64)(self._find_fault)

    def set_public_host(self, host: str | None) -> None:
        """The one that OAuth knows the server by, which may change while it runs."""
        self._allowed = (self._given | {_host_of(f"//{host or ''}")}) - {""}
        self._fault.cache_clear()

    def check(self, request: Request) -> None:
        headers = request.headers
        if fault := self._fault(headers.get("host", ""), headers.get("origin")):
            raise HttpError(403, f"{fault} {self._remedy}")

    def _find_fault(self, host: str, origin: str | None) -> str | None:
        name = _host_of(f"//{host}")
        if not (name == "localhost" or _is_address(name) or self._allowed & {name, "*"}):
            return f"The Host {host[:100]!r} is not allowed."
        if origin is None or origin.partition("://")[2] == host:
            return None
        page = _host_of(origin)
        if is_loopback(page) or (page != "*" and page in self._allowed):
            return None
        return f"The Origin {origin[:100]!r} is not allowed."
