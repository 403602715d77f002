"""The `policy`, `rateLimits` and `approvals` keys."""

from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from mcpyard.config.fields import Patterns, about


@lru_cache(maxsize=1024)
def searcher(expression: str) -> Callable[[str], bool]:
    """Takes linear time whatever the text, which Python's own expressions do not."""
    from jsonschema_rs import RegexOptions, validator_for

    try:
        return validator_for({"pattern": expression}, pattern_options=RegexOptions()).is_valid
    except ValueError:
        raise ValueError(
            '"matches" must be a regular expression, without lookaround or backreferences'
        ) from None


class Condition(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """Tests of one argument, which must all hold."""

    one_of: Annotated[list[Any] | None, about("It equals one of these values.")] = None
    matches: Annotated[str | None, about("This regular expression is found in it.")] = None
    under: Annotated[str | None, about("It is this path, or a path below it.")] = None
    at_least: Annotated[float | None, about("It is this number or more.")] = None
    at_most: Annotated[float | None, about("It is this number or less.")] = None

    def __post_init__(self) -> None:
        tests = (self.one_of, self.matches, self.under, self.at_least, self.at_most)
        if all(test is None for test in tests):
            raise ValueError('it needs "oneOf", "matches", "under", "atLeast" or "atMost"')
        if self.matches is not None:
            searcher(self.matches)
        if any("${" in text for text in (self.under or "", self.matches or "")):
            raise ValueError("variables are not expanded in a rule; write the value itself")
        if (self.under or "").startswith("~"):
            raise ValueError('"under" is compared as text, so write the folder in place of ~')


class Rule(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """What happens to the requests that fit all of its other keys."""

    match: Annotated[str, Meta(max_length=1024), about("A pattern of SERVER__NAME or SERVER__URI.")]
    action: Annotated[Literal["allow", "deny", "ask"], about("What happens to the request.")]
    principals: Annotated[Patterns, about("Patterns of whom it is for. Default: all.")] = field(
        default_factory=lambda: ["*"]
    )
    when: Annotated[dict[str, Condition], about("Conditions, by the argument's name.")] = {}
    admin: Annotated[bool, about('With "ask", only an administrator can approve.')] = False
    reason: Annotated[str | None, about("Shown to the caller and to the approver.")] = None

    def __post_init__(self) -> None:
        if self.admin and self.action != "ask":
            raise ValueError('"admin" goes only with the action "ask"')
        if not self.principals:
            raise ValueError('"principals" is empty; leave it out to mean everyone')


class RateLimit(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """How many tool calls, reads and prompts each principal may make."""

    calls: Annotated[int, Meta(ge=1), about("The number of calls.")]
    seconds: Annotated[float, Meta(gt=0), about("The time in which they may be made.")] = 60


class ApprovalSettings(Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """Calls that a rule holds for approval."""

    wait: Annotated[
        float,
        Meta(ge=0, le=86_400),
        about("Seconds that a call waits before it is told to retry."),
    ] = 50
    expiry: Annotated[
        float,
        Meta(gt=0, le=604_800),
        about("Seconds for which a request, or its approval, holds."),
    ] = 900
