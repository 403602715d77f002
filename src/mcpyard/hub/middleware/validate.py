"""Stage: decode a call's arguments, once, to repair and check them and to evaluate the rules."""

from collections.abc import Awaitable

from msgspec.structs import replace

from mcpyard.core.call import Call, Handler, Outcome
from mcpyard.core.workers import in_process
from mcpyard.hub.compat.arguments import UnfitArguments, is_heavy
from mcpyard.hub.middleware.record import exchange_of
from mcpyard.hub.router import route_of
from mcpyard.hub.rules import Examined, Refusal, examine
from mcpyard.wire.headers import check_param_headers


def validate(inner: Handler) -> Handler:
    def handle(call: Call) -> Awaitable[Outcome]:
        earlier = call.examined
        if isinstance(earlier, Examined) and earlier.arguments is call.params.get("arguments"):
            return inner(call)
        return check(call)

    async def check(call: Call) -> Outcome:
        route, given = route_of(call), call.params.get("arguments")
        offer, headers = route.offer, call.param_headers
        if call.examined:  # They mirror arguments that a plug-in has since changed.
            headers = None
        elif offer and offer.mirrored and headers is not None:
            check_param_headers(offer.mirrored, call.param("arguments"), headers)
        work = given, offer.check if offer else None, route.rules
        try:
            is_decoded = work[1] or work[2]
            found = (
                await in_process(examine, *work)
                if is_decoded and is_heavy(given)
                else examine(*work)
            )
        except UnfitArguments as faults:
            raise Refusal(f"Invalid arguments for {route.called}. {faults}") from None
        if found.is_repaired:
            exchange_of(call).note("The arguments were mended to fit the tool's schema.")
        params = call.params
        if found.arguments is not None:
            params = params | {"arguments": found.arguments}
        return await inner(replace(call, params=params, param_headers=headers, examined=found))

    return handle
