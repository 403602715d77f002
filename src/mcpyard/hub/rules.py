"""The policy's rules: which of them concern a call, and what they decide about its arguments."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from mcpyard.config.model import Config
from mcpyard.config.policy import Rule
from mcpyard.core.call import Call
from mcpyard.hub.catalogue.patterns import Pattern, Spellings, glob
from mcpyard.hub.compat.arguments import (
    ArgumentCheck,
    UnfitArguments,
    decode_arguments,
    encode_arguments,
)
from mcpyard.hub.conditions import evaluate
from mcpyard.hub.defaults import declared_along
from mcpyard.wire.errors import INVALID_REQUEST, ToolError
from mcpyard.wire.fields import encode
from mcpyard.wire.methods import SEPARATOR

Decision = tuple[int, Rule]  # A rule that denies or asks, with its number.


class Refusal(ToolError):
    """How a guard says no. For a tool it becomes a result with `isError`, which the model reads."""

    def __init__(self, message: str) -> None:
        super().__init__(message, INVALID_REQUEST)


def denial(subject: str, number: int, rule: Rule) -> Refusal:
    reason = f" {rule.reason}" if rule.reason else ""
    with_these = " with these arguments" * bool(rule.when)
    return Refusal(
        f"{subject[:200]} is denied{with_these} by rule {number} of the hub's policy.{reason}"
    )


class MatchedRules:
    """The rules that may decide about one tool, prompt or resource, with their numbers.

    It holds only plain data, so that it can be pickled.
    """

    def __init__(self, rules: Sequence[tuple[int, Rule]], schema: dict[str, Any]) -> None:
        self._rules = rules
        names = {name for _, rule in rules for name in rule.when}
        self._declared = {name: declared_along(schema, name) for name in names}
        self.always_denies = (
            all(rule.action == "deny" for _, rule in rules) and not rules[-1][1].when
        )

    def decide(self, arguments: Any) -> Decision | None:
        """If it is an omitted argument that stops the call, the rule's reason says so."""
        omitted: list[str] = []
        for number, rule in self._rules:
            restricts = rule.action != "allow"
            lacking, fails, fails_anyway = [], False, False
            for name, test in rule.when.items():
                declared = self._declared[name]
                holds, is_omitted = evaluate(arguments, name, test, declared, restricts=restricts)
                if is_omitted:
                    lacking.append(name)
                fails |= not holds
                fails_anyway |= not (holds or is_omitted)
            if not fails:
                return (number, _explained(rule, omitted + lacking)) if restricts else None
            if not (restricts or fails_anyway):
                omitted += lacking
        return None


class Examined(Struct):
    """All that the stages need of a call's arguments, so that they are decoded only once."""

    arguments: Any  # Exactly those that were judged, so with no key twice.
    is_repaired: bool = False
    decision: Decision | None = None
    faults: str = ""  # Why they do not fit the schema.


def examine(given: Any, check: ArgumentCheck | None, rules: MatchedRules | None) -> Examined:
    """For large arguments this runs in another process."""
    if check is None and rules is None:
        return Examined(given)
    try:
        arguments = decode_arguments(given)
        arguments, is_repaired = check.checked(arguments) if check else (arguments, False)
    except UnfitArguments as faults:
        return Examined(None, faults=faults.message)
    judged = encode_arguments(arguments) if check or given is not None else None
    return Examined(judged, is_repaired, rules.decide(arguments) if rules else None)


def decision_of(call: Call) -> Decision | None:
    """For the stages after `validate`."""
    return call.examined.decision if isinstance(call.examined, Examined) else None


def _explained(rule: Rule, omitted: list[str]) -> Rule:
    if not omitted:
        return rule
    names = " or ".join(f"`{name}`" for name in dict.fromkeys(omitted))
    note = f"The call gives no value for {names}, so the server would choose one."
    if rule.action == "deny":
        note += " Call again with an explicit value."
    return replace(rule, reason=f"{rule.reason} {note}" if rule.reason else note)


class Policy:
    def __init__(self, config: Config, principal: str) -> None:
        self.patterns = [Pattern(rule.match, config.servers) for rule in config.settings.policy]
        self.rules = [
            (number, rule, self.patterns[number - 1])
            for number, rule in enumerate(config.settings.policy, 1)
            if any(glob(pattern).match(principal) for pattern in rule.principals)
        ]
        # Equal for two policies that decide alike.
        self.basis = encode([(number, rule, p.server) for number, rule, p in self.rules])

    def restricts(self, key: str) -> bool:
        """Whether anything of this server may be denied or need approval."""
        return any(rule.action != "allow" and p.may_match(key) for _, rule, p in self.rules)

    def matched_rules(
        self,
        key: str,
        spellings: Spellings,
        takes: Callable[[str, bool], bool] = lambda argument, is_named: True,
        schema: Callable[[], dict[str, Any]] = dict,
    ) -> MatchedRules | None:
        """None if every request for it is allowed.

        A caller can add any argument that the server ignores, so only one that it `takes` allows.
        """
        found = []
        for number, rule, pattern in self.rules:
            is_named = rule.match.endswith(tuple(SEPARATOR + name for name in spellings.sure))
            if (
                pattern.admits(key, spellings) and all(takes(a, is_named) for a in rule.when)
                if rule.action == "allow"
                else pattern.bars(key, spellings)
            ):
                found.append((number, rule))
                if not rule.when:
                    break
        if all(rule.action == "allow" for _, rule in found):
            return None
        return MatchedRules(found, schema() if any(rule.when for _, rule in found) else {})
