"""Stage: refuse what a rule denies."""

from collections.abc import Awaitable

from mcpyard.core.call import Call, Handler, Outcome
from mcpyard.hub.policy import decision_of, denial
from mcpyard.hub.router import route_of
from mcpyard.wire.methods import SEPARATOR


def policy(inner: Handler) -> Handler:
    def handle(call: Call) -> Awaitable[Outcome]:
        if (decision := decision_of(call)) and decision[1].action == "deny":
            route = route_of(call)
            raise denial(f"{route.server}{SEPARATOR}{route.name}", *decision)
        return inner(call)

    return handle
