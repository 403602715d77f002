"""Comparing JSON values, where masked secrets and ignored fields match anything."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import zip_longest
from typing import Any

import msgspec
from msgspec import UNSET, Struct

from mcpyard.core.masking import MASK


class Difference(Struct):
    """A side that lacks the field has no value."""

    path: str
    recorded: Any = UNSET
    live: Any = UNSET


class Comparer(Struct):
    ignored: Sequence[str] = ()  # Patterns, each for a path or for its end.
    ignored_texts: Sequence[re.Pattern[str]] = ()
    masked: bool = False

    def same(self, recorded: Any, live: Any) -> bool:
        return next(self.differences("", recorded, live), None) is None

    def differences(self, path: str, recorded: Any, live: Any) -> Iterator[Difference]:
        if any(fnmatchcase(path, p) or fnmatchcase(path, f"*.{p}") for p in self.ignored):
            return
        if isinstance(recorded, dict) and isinstance(live, dict):
            for key in recorded | live:
                pair = recorded.get(key, UNSET), live.get(key, UNSET)
                yield from self.differences(f"{path}.{key}", *pair)
        elif isinstance(recorded, list) and isinstance(live, list):
            for index, pair in enumerate(zip_longest(recorded, live, fillvalue=UNSET)):
                yield from self.differences(f"{path}.{index}", *pair)
        elif isinstance(recorded, str) and isinstance(live, str):
            if self._same_text(recorded, live):
                return
            # Many tools give their JSON as text, whose fields should be as easy to ignore.
            if (one := _json_in(recorded)) is not None and (other := _json_in(live)) is not None:
                yield from self.differences(path, one, other)
            else:
                yield Difference(path, recorded, live)
        elif self.masked and recorded == MASK and live is not UNSET:
            return
        elif recorded != live or isinstance(recorded, bool) != isinstance(live, bool):
            yield Difference(path, recorded, live)

    def _same_text(self, recorded: str, live: str) -> bool:
        for pattern in self.ignored_texts:
            recorded, live = pattern.sub("", recorded), pattern.sub("", live)
        if not (self.masked and MASK in recorded):
            return recorded == live
        first, *middle, last = recorded.split(MASK)
        at = len(first)
        for part in middle:
            if (found := live.find(part, at)) < 0:
                return False
            at = found + len(part)
        return live.startswith(first) and live[at:].endswith(last)


def _json_in(text: str) -> Any:
    try:
        return msgspec.json.decode(text, type=dict | list)
    except (ValueError, RecursionError):
        return None
