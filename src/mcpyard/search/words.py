"""Cutting text into the words that a keyword index holds."""

import re
import unicodedata

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul, where spaces do not mark where a word ends.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7a3"
    "\U00020000-\U0003ffff"
)
UNSPACED = re.compile(f"[{_UNSPACED}]+")
_RUN = re.compile(f"([{_UNSPACED}]+)|([^\\W_{_UNSPACED}]+)")
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_FILLERS = frozenset(
    """a an and are as at be by can for from i in into is it its me my of on or please that the
    this to we with you your""".split()  # noqa: SIM905
)


def spelled_out(identifier: str) -> str:
    """`getHTTPStatus` and `get_http-status` as the words that they are made of."""
    return " ".join(re.sub(r"[_./-]", " ", _HUMP.sub(" ", identifier)).split())


def words(text: str) -> list[str]:
    """Unspaced text gives each character and each pair, which needs no dictionary."""
    found: list[str] = []
    for unspaced, word in _RUN.findall(unicodedata.normalize("NFKC", text)):
        if unspaced:
            found += [*unspaced, *map(str.__add__, unspaced, unspaced[1:])]
        elif word.islower():
            found.append(word.casefold())
        else:
            parts = _HUMP.split(word)
            found += [part.casefold() for part in ([word, *parts] if parts[1:] else parts)]
    return [word for word in found if word not in _FILLERS]
