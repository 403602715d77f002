"""What a bundle has."""

from collections.abc import Collection

from mcpyard.config.model import BundleEntry, Config
from mcpyard.hub.catalogue.patterns import Pattern, Spellings
from mcpyard.wire.errors import INVALID_PARAMS, MCPError
from mcpyard.wire.fields import encode

Bundles = frozenset[str] | None
"""The bundles that make up what a caller is shown. None for everything."""


def unknown_bundle(name: str, known: Collection[str]) -> MCPError:
    remedy = f"The bundles are: {', '.join(known)}." if known else 'Define it under "bundles".'
    return MCPError(f"There is no bundle {name[:64]!r}. {remedy}", INVALID_PARAMS)


class _Rules:
    def __init__(self, entry: BundleEntry, keys: Collection[str]) -> None:
        self.include = [Pattern(text, keys) for text in entry.include]
        self.exclude = [Pattern(text, keys) for text in entry.exclude]
        self.inner = entry.bundles


class Selection:
    """Some bundles, with the bundles that they include. One that does not exist has nothing."""

    def __init__(self, names: Collection[str], config: Config) -> None:
        defined, keys = config.settings.bundles, config.servers.keys()
        self.names = sorted(names)
        entries = [defined[name] for name in self.names if name in defined]
        self.searches = any(entry.search for entry in entries)
        self.pinned = [Pattern(text, keys) for entry in entries for text in entry.pinned]
        self.missing: list[str] = []
        self._rules: dict[str, _Rules] = {}
        pending = list(self.names)
        while pending:
            current = pending.pop()
            if current not in defined:
                self.missing.append(current)
            elif current not in self._rules:
                self._rules[current] = _Rules(defined[current], keys)
                pending += defined[current].bundles
        # Equal for two selections that have the same.
        self.basis = encode([self.names, {name: defined[name] for name in self._rules}, [*keys]])

    @property
    def own_patterns(self) -> list[Pattern]:
        own = [self._rules[name] for name in self.names if name in self._rules]
        return [p for rules in own for p in (*rules.include, *rules.exclude)] + self.pinned

    def may_use(self, key: str) -> bool:
        return any(p.may_match(key) for rules in self._rules.values() for p in rules.include)

    def has(self, key: str, spellings: Spellings) -> bool:
        """An exclusion holds for its own bundle and for what that takes from others."""
        pending, seen = list(self.names), set()
        while pending:
            name = pending.pop()
            rules = self._rules.get(name)
            if rules is None or name in seen:
                continue
            seen.add(name)
            if not any(pattern.bars(key, spellings) for pattern in rules.exclude):
                if any(pattern.admits(key, spellings) for pattern in rules.include):
                    return True
                pending += rules.inner
        return False
