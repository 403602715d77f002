"""Which server a resource URI belongs to.

A URI stays as its server gave it, unless that would lead to another server. It is then qualified,
keeping its scheme: `config://app` of the server `b` becomes `config://b__app`.
"""

import re
from collections import OrderedDict
from contextlib import suppress

from mcpyard.config.model import default_prefix
from mcpyard.wire.methods import SEPARATOR
from mcpyard.wire.uritemplate import UriTemplate

MAX_LINKS = 4096
_MAX_LINK_LENGTH = 2048
_SCHEME = re.compile(r"(?:[A-Za-z][A-Za-z0-9+.-]*:(?://)?)?")


def _split(uri: str) -> tuple[str, str]:
    scheme = _SCHEME.match(uri)
    assert scheme is not None
    return scheme[0], uri[scheme.end() :]


def markers_for(keys: list[str]) -> dict[str, str]:
    """Lower case, since clients fold the case of what looks like a host name."""
    markers: dict[str, str] = {}
    for key in keys:
        label = default_prefix(key).lower().replace(SEPARATOR, "-")
        while label + SEPARATOR in markers.values():
            label += "-"
        markers[key] = label + SEPARATOR
    return markers


class Links(OrderedDict[str, str]):
    """URIs that no list shows but a result has linked to, with the server that did."""

    def note(self, uri: str, key: str) -> None:
        if len(uri) <= _MAX_LINK_LENGTH:
            self[uri] = key
            self.move_to_end(uri)
            if len(self) > MAX_LINKS:
                self.popitem(last=False)


class UriRoutes:
    def __init__(self, markers: dict[str, str], links: Links) -> None:
        self._markers = markers
        self._links = links
        self._exact: dict[str, str] = {}
        self._template_owners: dict[str, str] = {}
        self._templates: list[tuple[UriTemplate, str]] = []
        self._schemes: dict[str, dict[str, None]] = {}
        self.readers: list[str] = []  # The servers that have resources at all.

    def claim(self, uri: str, key: str) -> str:
        """The first server in the file to list a URI keeps it."""
        self._schemes.setdefault(_split(uri)[0], {})[key] = None
        if self._qualifier(uri) is None and self._exact.setdefault(uri, key) == key:
            return uri
        return self.qualified(uri, key)

    def claim_template(self, text: str, key: str) -> str:
        self._schemes.setdefault(_split(text)[0], {})[key] = None
        if self._qualifier(text) is not None or self._template_owners.setdefault(text, key) != key:
            return self.qualified(text, key)
        with suppress(ValueError):  # It is still listed, and found by its scheme.
            self._templates.append((UriTemplate(text), key))
        return text

    def qualified(self, uri: str, key: str) -> str:
        scheme, rest = _split(uri)
        return scheme + self._markers[key] + rest

    def _qualifier(self, uri: str) -> tuple[str, str] | None:
        if SEPARATOR in uri:
            scheme, rest = _split(uri)
            for key, marker in self._markers.items():
                if rest.startswith(marker):
                    return key, scheme + rest.removeprefix(marker)
        return None

    def owners(self, uri: str) -> list[tuple[str, str]]:
        """The servers known to have this URI, likeliest first, each with its own spelling of it."""
        if qualifier := self._qualifier(uri):
            return [qualifier]
        if key := self._exact.get(uri) or self._template_owners.get(uri) or self._linker(uri):
            return [(key, uri)]
        matching = (key for template, key in self._templates if template.match(uri) is not None)
        return [(key, uri) for key in dict.fromkeys(matching)]

    def _linker(self, uri: str) -> str | None:
        key = self._links.get(uri)
        return key if key in self._markers else None

    def guesses(self, uri: str) -> list[tuple[str, str]]:
        """Servers need not list all that they have, so an unknown URI is still worth asking for."""
        same_scheme = self._schemes.get(_split(uri)[0], {})
        unlisted = [
            k for k in self.readers if not any(k in keys for keys in self._schemes.values())
        ]
        likely = [*same_scheme, *unlisted]
        return [(key, uri) for key in likely or self.readers]

    def link(self, uri: str, key: str) -> str:
        """The spelling that leads a client back to this server."""
        owners = self.owners(uri)
        if not owners:
            self._links.note(uri, key)
        elif owners[0] != (key, uri):
            return self.qualified(uri, key)
        return uri
