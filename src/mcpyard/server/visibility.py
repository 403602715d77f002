"""Hiding a component from some callers."""

import inspect
import logging
from collections.abc import Callable

from mcpyard.core.caller import Caller

log = logging.getLogger("mcpyard")

Visible = Callable[[Caller], bool]


def checked_rule(visible: Visible | None) -> Visible | None:
    if visible is not None and (not callable(visible) or inspect.iscoroutinefunction(visible)):
        raise TypeError("visible must be a plain function that takes the Caller, and not async.")
    return visible


def shows(visible: Visible | None, caller: Caller | None) -> bool:
    """A rule that fails hides. With no caller, it is the server itself that looks."""
    if visible is None or caller is None:
        return True
    try:
        verdict: object = visible(caller)
        if inspect.isawaitable(verdict):
            raise TypeError("It gave something to await, which would always count as true.")
        return bool(verdict)
    except Exception:
        log.exception("A `visible` function failed, so its component is hidden.")
        return False
