"""Cutting text into the words that a keyword index holds."""

import re
import unicodedata

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul, where spaces do not mark where a word ends.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7a3"
    "\U00020000-\U0003ffff"
)
_RUN = re.compile(f"([{_UNSPACED}]+)|((?:(?![{_UNSPACED}])[^\\W_])+)")
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")


def spelled_out(identifier: str) -> str:
    """`getHTTPStatus` and `get_http-status` as the words that they are made of."""
    return " ".join(re.sub(r"[_./-]", " ", _HUMP.sub(" ", identifier)).split())


def words(text: str) -> list[str]:
    found: list[str] = []
    for unspaced, word in _RUN.findall(unicodedata.normalize("NFKC", text)):
        if unspaced:
            found += [*unspaced, *map(str.__add__, unspaced, unspaced[1:])]
        else:
            parts = _HUMP.split(word)
            found += [part.casefold() for part in ([word, *parts] if parts[1:] else parts)]
    return found
