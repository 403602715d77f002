"""The ordered rules, as they apply to one principal."""

from collections.abc import Callable, Sequence
from typing import Any

from mcpyard.config.model import Config
from mcpyard.config.policy import Rule
from mcpyard.hub.guards.conditions import meets
from mcpyard.hub.patterns import Pattern, Spellings, glob


class Ruling:
    """The rules that may decide about one tool, prompt or resource, with their numbers."""

    def __init__(self, rules: Sequence[tuple[int, Rule]]) -> None:
        self._rules = rules
        self.always_denies = (
            all(rule.action == "deny" for _, rule in rules) and not rules[-1][1].when
        )

    def decide(self, arguments: Any) -> tuple[int, Rule] | None:
        for number, rule in self._rules:
            if meets(arguments, rule.when, restricts=rule.action != "allow"):
                return None if rule.action == "allow" else (number, rule)
        return None


class Policy:
    def __init__(self, config: Config, principal: str) -> None:
        self.patterns = [Pattern(rule.match, config.servers) for rule in config.settings.policy]
        self.rules = [
            (number, rule, self.patterns[number - 1])
            for number, rule in enumerate(config.settings.policy, 1)
            if any(glob(pattern).match(principal) for pattern in rule.principals)
        ]

    def restricts(self, key: str) -> bool:
        """Whether anything of this server may be denied or need approval."""
        return any(rule.action != "allow" and p.may_match(key) for _, rule, p in self.rules)

    def ruling(
        self, key: str, spellings: Spellings, takes: Callable[[str], bool] = lambda argument: True
    ) -> Ruling | None:
        """None if every request for it is allowed.

        A caller can add any argument that the server ignores, so only one that it `takes` allows.
        """
        found = []
        for number, rule, pattern in self.rules:
            if (
                pattern.admits(key, spellings) and all(map(takes, rule.when))
                if rule.action == "allow"
                else pattern.bars(key, spellings)
            ):
                found.append((number, rule))
                if not rule.when:
                    break
        return Ruling(found) if any(rule.action != "allow" for _, rule in found) else None
