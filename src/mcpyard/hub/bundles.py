"""What a bundle has.

Patterns match a server's key and the name or URI that the server itself uses, so that no prefix,
shortening or override lets something in or out.
"""

import fnmatch
import re
from collections.abc import Collection, Iterable, Sequence
from urllib.parse import unquote

from mcpyard.config.model import BundleEntry, Config
from mcpyard.wire.errors import INVALID_PARAMS, MCPError
from mcpyard.wire.methods import SEPARATOR

_DOT_SEGMENT = re.compile(r"(?:\A|[/\\:])\.\.?(?:\Z|[/\\?#])")


def unknown_bundle(name: str, config: Config) -> MCPError:
    known = ", ".join(config.settings.bundles)
    remedy = f"The bundles are: {known}." if known else 'Define it under "bundles".'
    return MCPError(f"There is no bundle {name[:64]!r}. {remedy}", INVALID_PARAMS)


class Pattern:
    """`*` stands for any text. Nothing else is special, since URIs use `?` and `[` themselves."""

    def __init__(self, text: str, keys: Collection[str]) -> None:
        self.text = text
        # `a__*` is about the server `a`, and not about one that is called `a__b`.
        named = (key for key in keys if text.startswith(key + SEPARATOR))
        self._server = max(named, key=len, default=None)
        expression = fnmatch.translate(re.sub(r"([\[?])", r"[\1]", text))
        self._exact = re.compile(expression).match
        self._any_case = re.compile(expression, re.IGNORECASE).match

    def matches(self, key: str, name: str, *, any_case: bool = False) -> bool:
        match = self._any_case if any_case else self._exact
        return self._server in (None, key) and match(key + SEPARATOR + name) is not None

    def may_match(self, key: str) -> bool:
        if self._server is not None:
            return self._server == key
        head, star, _ = self.text.partition("*")
        return bool(star) and (key + SEPARATOR).startswith(head)


class _Rules:
    def __init__(self, entry: BundleEntry, keys: Collection[str]) -> None:
        self.include = [Pattern(text, keys) for text in entry.include]
        self.exclude = [Pattern(text, keys) for text in entry.exclude]
        self.inner = entry.bundles


class Selection:
    """A bundle with the bundles that it includes. One that does not exist has nothing."""

    def __init__(self, name: str, config: Config) -> None:
        defined, keys = config.settings.bundles, config.servers.keys()
        self.name = name
        self.entry = defined.get(name, BundleEntry())
        self.pinned = [Pattern(text, keys) for text in self.entry.pinned]
        self.missing: list[str] = []
        self._rules: dict[str, _Rules] = {}
        pending = [name]
        while pending:
            current = pending.pop()
            if current not in defined:
                self.missing.append(current)
            elif current not in self._rules:
                self._rules[current] = _Rules(defined[current], keys)
                pending += defined[current].bundles

    @property
    def own_patterns(self) -> list[Pattern]:
        rules = self._rules.get(self.name)
        return [*rules.include, *rules.exclude, *self.pinned] if rules else []

    def may_use(self, key: str) -> bool:
        return any(p.may_match(key) for rules in self._rules.values() for p in rules.include)

    def has(self, key: str, name: str) -> bool:
        return self._decide(key, [name], [name], any_case=False)

    def has_resource(self, key: str, uri: str, templates: Sequence[str], *, listed: bool) -> bool:
        """`templates` are those of the server that the URI fits.

        A server may take several spellings for one resource, so exclusions look past case and
        percent-encoding, and a URI with `.` or `..` as a segment gets in only by being listed.
        """
        decoded = unquote(uri)
        if not listed and _DOT_SEGMENT.search(decoded):
            return False
        bare = re.split(r"[?#]", decoded)[0].rstrip("/")
        spellings = [uri, decoded, bare, re.sub(r"(?<![:/])//+", "/", bare), *templates]
        return self._decide(key, [uri] if listed else [uri, *templates], spellings, any_case=True)

    def _decide(
        self, key: str, for_include: list[str], for_exclude: list[str], *, any_case: bool
    ) -> bool:
        """An exclusion holds for its own bundle and for what that takes from others."""
        pending, seen = [self.name], set()
        while pending:
            name = pending.pop()
            rules = self._rules.get(name)
            if rules is None or name in seen:
                continue
            seen.add(name)
            if not _any(rules.exclude, key, for_exclude, any_case):
                if _any(rules.include, key, for_include, False):
                    return True
                pending += rules.inner
        return False


def _any(patterns: Iterable[Pattern], key: str, names: list[str], any_case: bool) -> bool:
    return any(p.matches(key, name, any_case=any_case) for p in patterns for name in names)
