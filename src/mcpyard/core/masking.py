"""Masking secrets: by the name that they go under, by their shape, and as known literals.

No pattern here can backtrack without a bound, so the time is linear in the input.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import msgspec

from mcpyard.wire.fields import as_raw, encode
from mcpyard.wire.text import well_formed

MASK = "***"

_SHORTEST_LITERAL = 8  # A shorter one would be found in innocent text, and so be given away.
_LONGEST_NAME = 128
_DEEPEST = 64
_LEAST_SHARE = 200  # Characters that a string keeps, however many others it shares a limit with.
_OVERHANG = 4096  # Read past a cut, so that a secret which straddles it is still recognised.
_UNLIMITED = 1 << 62

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_NAME = re.compile(
    r"passw(?:or)?d|pass ?phrase|passcode|secret(?!ar)|credential|authorization|cookie"
    r"|\b(?:pass|pwd|auth|bearer|jwt|dsn|otp|totp|cvv|sig)$|connection string|token(?: value)?$"
    r"|(?:access|refresh|api|auth) ?tokens$"
    r"|(?:api|app|access|account|admin|auth|client|encryption|licen[cs]e|master|private|service"
    r"|session|shared|signing|ssh|subscription) ?keys?\b|amz signature"
)
_ABOUT_A_SECRET = re.compile(
    r"\b(?:id|ids|name|names|file|path|url|uri|endpoint|type|length|count|policy|method|from"
    r"|(?:page|next|continuation|pagination|progress|sync|max|stop|eos|per) ?token)$"
)

_SHAPES = re.compile(
    r"-----BEGIN [A-Z ]{0,32}PRIVATE KEY[A-Z ]{0,8}-----(?s:.*?)(?:-----END [A-Z ]{0,48}-----|\Z)"
    r"|(?<![\w-])(?:"
    r"eyJ[\w-]{8,}+\.[\w-]*+(?:\.[\w-]*+){1,3}"
    r"|(?:mcpy_|sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|xapp-|AIza|ya29\."
    r"|pypi-AgE|whsec_)[\w-]{20,}+"
    r"|(?:hf|npm)_[A-Za-z0-9]{30,}+"
    r"|A[KS]IA[A-Z0-9]{16}\b)",
    re.ASCII,
)
# What comes before the secret is the one group that matches, and is kept.
_INTRODUCED = re.compile(
    r"(://[^\s/:@]{0,256}+:)(?:[^\s/\"]+(?=@)|(?!\d*+[/?#])[^\s@\"]{1,256}+(?=@))"
    r"|(\b[Bb]earer )[\w.~+/=-]{12,}+"
    r"|(\b(?i:password|identified by) ')[^']++"
    r"|(\s(?:-u|--user) ['\"]?[^\s:]{1,256}+:)[^\s'\"]++"
    r"|(hooks\.slack\.com/services/)[\w/]++"
)
_NAMED = re.compile(r"(?<![\w-])([\w-]++)(?:\\?[\"']?[ \t]?(?:=>|[:=])[ \t]{0,8}+|( )(?!-))")
_VALUE = re.compile(
    r"""(")(?:[^"\\]|\\.)*+|(\\")(?:[^"\\]|\\[^"])*+|(')[^']*+"""
    r"|(?!(?:true|false|null)\b)(?:(?i:bearer|basic|token) )?[^\s&\"']++"
)
_REST_OF_HEADER = re.compile(r"[^\r\n\"']++")

# Lower-cased text with none of these has nothing that the patterns above could find. Looking for
# each in turn is several times quicker than one regular expression.
_HINTS = (
    *("pass", "pwd", "secret", "credential", "auth", "cookie", "bearer", "jwt", "dsn", "otp"),
    *("cvv", "sig", "connection", "token", "key", "identified", "://", "eyj", "aiza", "ya29."),
    *("akia", "asia", "hooks.slack"),
)
_HINTS_WITH_HYPHEN = ("-u", "sk-", "glpat-", "xox", "xapp-", "pypi-")
_HINTS_WITH_UNDERSCORE = (
    *("mcpy_", "k_live_", "k_test_", "github_pat_", "whsec_", "hf_", "npm_"),
    *(f"gh{kind}_" for kind in "pousr"),
)

_decode = msgspec.json.Decoder().decode


def is_secret_name(name: str) -> bool:
    """True of `apiKey` and `DB_PASSWORD`, but not of `max_tokens`, `pageToken` or `secret_name`."""
    return _names_a_secret(name[-_LONGEST_NAME:])


@lru_cache(maxsize=4096)
def _names_a_secret(name: str) -> bool:
    words = " ".join(_WORDS.findall(name)).lower()
    return bool(_SECRET_NAME.search(words)) and not _ABOUT_A_SECRET.search(words)


class Masker:
    """A `limit` is a rough number of characters. What is cut says how much of it is missing."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        known = {secret for secret in secrets if len(secret) >= _SHORTEST_LITERAL}
        known |= {encode(well_formed(secret)).decode()[1:-1] for secret in known}
        self._literals = sorted(known, key=len, reverse=True)

    def text(self, text: str, limit: int = _UNLIMITED) -> str:
        unread = max(len(text) - limit - _OVERHANG, 0)
        text = well_formed(text[: limit + _OVERHANG])
        if self._is_suspect(text):
            for literal in self._literals:
                text = text.replace(literal, MASK)
            text = _SHAPES.sub(MASK, text)
            text = _INTRODUCED.sub(lambda match: match[match.lastindex or 0] + MASK, text)
            text = _mask_named(text)
        if missing := max(len(text) - limit, 0) + unread:
            return f"{text[:limit]}…[{missing} more characters]"
        return text

    def value(self, value: Any, limit: int = _UNLIMITED) -> Any:
        """A masked copy of anything encodable, `Raw` included, as dicts, lists and scalars."""
        return _decode(self.json(value, limit))

    def json(self, value: Any, limit: int = _UNLIMITED) -> str:
        """The same as JSON on one line. A `Raw` that cannot be decoded becomes a string."""
        try:
            raw = as_raw(value)
        except (ValueError, RecursionError):  # It has text that is no Unicode, or has no bottom.
            return f'"{MASK}"'
        try:
            value = _decode(raw)
            if len(raw) <= limit:
                text = encode(value).decode()  # Without the escapes that could hide a name.
                if not self._is_suspect(text):
                    return text
                limit = _UNLIMITED
        except (ValueError, RecursionError):
            value = bytes(raw).decode(errors="replace")
        return encode(self._walk(value, limit, _DEEPEST)[0]).decode()

    def _is_suspect(self, text: str) -> bool:
        lowered = text.lower()
        return (
            _has_any(lowered, _HINTS)
            or ("-" in text and _has_any(lowered, _HINTS_WITH_HYPHEN))
            or ("_" in text and _has_any(lowered, _HINTS_WITH_UNDERSCORE))
            or _has_any(text, self._literals)
        )

    def _walk(self, value: Any, room: int, depth: int) -> tuple[Any, int]:
        """Also gives the room used. Members share it, so a long one cannot crowd out the rest."""
        if isinstance(value, str):
            text = self.text(value, max(room, _LEAST_SHARE))
            return text, len(text) + 3
        if not isinstance(value, dict | list):
            return value, len(str(value)) + 1
        if not depth:
            return "…", 4
        is_object = isinstance(value, dict)
        members: list[tuple[str, Any]] = []
        used = 2
        for name, member, is_secret in _members(value):
            left = len(value) - len(members)
            if used > max(room, _LEAST_SHARE):
                members.append(("…", f"…[{left} more]"))
                break
            if is_secret and member not in (None, "") and not isinstance(member, bool):
                member = MASK
            name = name and self.text(name, _LEAST_SHARE)
            member, size = self._walk(member, (room - used) // left, depth - 1)
            members.append((name, member))
            used += size + len(name) + 3 * is_object
        return dict(members) if is_object else [member for _, member in members], used


def _has_any(text: str, parts: Iterable[str]) -> bool:
    for part in parts:  # noqa: SIM110  A generator would double the time.
        if part in text:
            return True
    return False


def _members(value: dict[str, Any] | list[Any]) -> Iterable[tuple[str, Any, bool]]:
    """A secret's name may stand beside it: `{"name": …, "value": …}` and `["--token", …]`."""
    if isinstance(value, dict):
        label = value.get("name", value.get("key"))
        is_labelled = isinstance(label, str) and is_secret_name(label)
        for name, member in value.items():
            yield name, member, is_secret_name(name) or (is_labelled and name == "value")
        return
    before = None
    for member in value:
        is_flag = isinstance(before, str) and before.startswith("-") and "=" not in before
        yield "", member, is_flag and is_secret_name(str(before))
        before = member


def _mask_named(text: str) -> str:
    """As in `name=value`, `Name: value`, `"name": "value"` and `--name value`."""
    parts, kept, at = [], 0, 0
    while named := _NAMED.search(text, at):
        name, at = named[1], named.end()
        if (named[2] and not name.startswith("-")) or not is_secret_name(name):
            continue
        is_header = name.lower().endswith(("authorization", "cookie")) and ":" in named[0]
        if value := (is_header and _REST_OF_HEADER.match(text, at)) or _VALUE.match(text, at):
            parts += [text[kept:at], value[value.lastindex] if value.lastindex else "", MASK]
            kept = at = value.end()
    return "".join([*parts, text[kept:]])
