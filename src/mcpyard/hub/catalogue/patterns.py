"""The patterns of bundles and rules.

They match a server's key and the name or URI that the server itself uses, so that no prefix,
shortening or override lets something in or out.
"""

import fnmatch
import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from urllib.parse import unquote

from msgspec import Struct

from mcpyard.wire.methods import SEPARATOR

_DOT_SEGMENT = re.compile(r"(?:\A|[/\\:])\.\.?(?:\Z|[/\\?#])")

# Most servers read a URI with a browser's parser, which drops these and then resolves the rest.
_DROPPED = re.compile(r"[\0-\x1f]|\A | \Z")
_FILE_START = re.compile(r"\Afile:/*(?:localhost/)?", re.IGNORECASE)
_USUAL_PORT = re.compile(
    r"\A(https?:)/*(?:[^/]*@)?([^/:]*)(?::0*(?:80|443)?)?(?![^/])", re.IGNORECASE
)


@lru_cache(maxsize=4096)
def glob(text: str, flags: int = 0) -> re.Pattern[str]:
    """`*` stands for any text. Nothing else is special, since URIs use `?` and `[` themselves."""
    return re.compile(fnmatch.translate(re.sub(r"([\[?])", r"[\1]", text)), flags)


class Spellings(Struct):
    """What a request names. Letting it in takes a sure match, and keeping it out a possible one."""

    sure: Sequence[str]
    possible: Sequence[str] | None  # None if it could be anything that its server has.
    any_case: bool = False

    @classmethod
    def of_name(cls, name: str) -> "Spellings":
        return cls([name], [name])

    @classmethod
    def of_uri(cls, uri: str, templates: Sequence[str], *, listed: bool) -> "Spellings":
        """`templates` are those of the server that the URI fits.

        A server may take several spellings for one resource: in another case, percent-encoded, with
        what goes without saying, or by way of `.` and `..`.
        """
        decoded = unquote(uri)
        if not listed and (_DOT_SEGMENT.search(decoded) or _DROPPED.search(uri)):
            return cls([], None)
        bare = re.split(r"[?#]", decoded)[0].rstrip("/")
        usual = _USUAL_PORT.sub(r"\1//\2", _FILE_START.sub("file:///", bare.replace("\\", "/")))
        possible = [uri, decoded, bare, re.sub(r"(?<![:/])//+", "/", usual), *templates]
        return cls([uri] if listed else [uri, *templates], possible, any_case=True)


class Pattern:
    def __init__(self, text: str, keys: Collection[str]) -> None:
        self.text = text
        # `a__*` is about the server `a`, and not about one that is called `a__b`.
        named = (key for key in keys if text.startswith(key + SEPARATOR))
        self.server = max(named, key=len, default=None)
        self._exact = glob(text).match
        self._any_case = glob(text, re.IGNORECASE).match

    def matches(self, key: str, name: str, *, any_case: bool = False) -> bool:
        match = self._any_case if any_case else self._exact
        return self.server in (None, key) and match(key + SEPARATOR + name) is not None

    def admits(self, key: str, spellings: Spellings) -> bool:
        return any(self.matches(key, name) for name in spellings.sure)

    def bars(self, key: str, spellings: Spellings) -> bool:
        if spellings.possible is None:
            return self.may_match(key)
        return any(self.matches(key, n, any_case=spellings.any_case) for n in spellings.possible)

    def may_match(self, key: str) -> bool:
        if self.server is not None:
            return self.server == key
        head, star, _ = self.text.partition("*")
        return bool(star) and (key + SEPARATOR).startswith(head)
