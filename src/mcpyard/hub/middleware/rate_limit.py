"""Stage: bound how often each principal may call."""

import math
import time
from collections import OrderedDict
from collections.abc import Awaitable

from mcpyard.config.sections import RateLimit
from mcpyard.core.call import Call, Handler, Outcome
from mcpyard.core.questions import MAX_ROUNDS
from mcpyard.hub.catalogue.bundles import glob
from mcpyard.hub.dispatcher import Dispatcher
from mcpyard.hub.middleware.resolve import record_target
from mcpyard.hub.policy import Refusal
from mcpyard.wire import methods

_MAX_BUCKETS = 10_000
_FREE = {methods.DISCOVER, methods.LISTEN, methods.COMPLETE, *methods.LISTS, *methods.TASK_METHODS}
_NAMED = {methods.CALL_TOOL: methods.TOOLS, methods.GET_PROMPT: methods.PROMPTS}


class RateLimits:
    def __init__(self, inner: Handler, dispatcher: Dispatcher) -> None:
        self._inner = inner
        self._dispatcher = dispatcher
        # Each bucket is the moment at which it would be full again.
        self._full_at: OrderedDict[tuple[str, bool], float] = OrderedDict()

    def __call__(self, call: Call) -> Awaitable[Outcome]:
        limits = self._dispatcher.config.settings.rate_limits
        if limits and call.method not in _FREE:
            try:
                self._charge(limits, call.caller.principal, continues=call.state is not None)
            except Refusal as refusal:
                return self._refuse(call, refusal)
        return self._inner(call)

    async def _refuse(self, call: Call, refusal: Refusal) -> Outcome:
        if kind := _NAMED.get(call.method):
            record_target(await self._dispatcher.endpoint(call.caller), kind, call)
        raise refusal

    def _charge(self, limits: dict[str, RateLimit], principal: str, *, continues: bool) -> None:
        """Answering a question is no new call. It has a wider limit, which only replays reach."""
        limit = next((v for pattern, v in limits.items() if glob(pattern).match(principal)), None)
        if limit is None:
            return
        now, bucket = time.monotonic(), (principal, continues)
        cost = limit.seconds / limit.calls / (MAX_ROUNDS if continues else 1)
        debt = min(max(self._full_at.get(bucket, now) - now, 0), limit.seconds) + cost
        if debt > limit.seconds * (1 + 1e-9):
            raise Refusal(
                f"{principal} is limited to {limit.calls} calls in {limit.seconds:g} s. "
                f"Try again in {math.ceil(debt - limit.seconds)} s."
            )
        self._full_at[bucket] = now + debt
        self._full_at.move_to_end(bucket)
        if len(self._full_at) > _MAX_BUCKETS:
            self._full_at.popitem(last=False)
