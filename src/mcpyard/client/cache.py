"""Results kept for as long as their `ttlMs` allows."""

import time
from collections import OrderedDict
from typing import Any

from mcpyard.wire.fields import Fields, field
from mcpyard.wire.methods import LISTS, READ_RESOURCE, RESOURCE_UPDATED

MAX_ENTRIES = 512
MAX_BYTES = 64 * 1024 * 1024

Key = tuple[str, str]  # The method, and the URI if there is one.


class ResultCache:
    def __init__(self) -> None:
        self.generation = 0
        """Moves on at each invalidation, so that a result fetched before one is not kept."""
        self._entries: OrderedDict[Key, tuple[float, int, Any]] = OrderedDict()
        self._size = 0

    def get(self, key: Key) -> Any:
        entry = self._entries.get(key)
        if entry is None or entry[0] <= time.monotonic():
            return None
        self._entries.move_to_end(key)
        return entry[2]

    def put(self, key: Key, value: Any, size: int, ttl_ms: float, generation: int) -> None:
        if generation != self.generation:
            return
        self._drop(key)
        self._entries[key] = time.monotonic() + ttl_ms / 1000, size, value
        self._size += size
        while len(self._entries) > MAX_ENTRIES or self._size > MAX_BYTES:
            self._drop(next(iter(self._entries)))

    def invalidate(self, notification: str, params: Fields) -> None:
        self.generation += 1
        if notification == RESOURCE_UPDATED:
            self._drop((READ_RESOURCE, field(params, "uri", str, "")))
        for kind in LISTS.values():
            if kind.changed == notification:
                self._drop((kind.method, ""))

    def clear(self) -> None:
        self.generation += 1
        self._entries.clear()
        self._size = 0

    def _drop(self, key: Key) -> None:
        if entry := self._entries.pop(key, None):
            self._size -= entry[1]
