"""How often each principal may call."""

import math
import time
from collections import OrderedDict

from mcpyard.config.policy import RateLimit
from mcpyard.core.questions import MAX_ROUNDS
from mcpyard.hub.guards.refusal import Refusal
from mcpyard.hub.patterns import glob

_MAX_BUCKETS = 10_000


class Rates:
    """Each bucket is the moment at which it would be full again."""

    def __init__(self) -> None:
        self._full_at: OrderedDict[tuple[str, bool], float] = OrderedDict()

    def charge(self, limits: dict[str, RateLimit], principal: str, *, continues: bool) -> None:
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
