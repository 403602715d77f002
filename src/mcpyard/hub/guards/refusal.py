"""How a guard says no."""

from mcpyard.config.policy import Rule
from mcpyard.wire.errors import INVALID_REQUEST, MCPError


class Refusal(MCPError):
    """For a tool it becomes a result with `isError`, so that the model reads why."""

    def __init__(self, message: str) -> None:
        super().__init__(message, INVALID_REQUEST)


def denial(subject: str, number: int, rule: Rule) -> Refusal:
    reason = f" {rule.reason}" if rule.reason else ""
    with_these = " with these arguments" * bool(rule.when)
    return Refusal(
        f"{subject[:200]} is denied{with_these} by rule {number} of the hub's policy.{reason}"
    )
