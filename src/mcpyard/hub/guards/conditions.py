"""Whether a call's arguments meet a rule's conditions.

There are three answers. A value that a test cannot judge, such as a number where text is expected,
counts against the caller: it fits a rule that restricts, and never one that allows.
"""

import posixpath
import re
import unicodedata
from decimal import Decimal
from typing import Any

from mcpyard.config.policy import Condition, searcher

_NUMBERS = (int, Decimal)
# A server may expand or decode these, and so reach a place that the text does not show.
_EXPANDABLE = re.compile(r"\A[~\s]|\s\Z|://|\Afile:|[\0$]|%[0-9A-Fa-f]{2}")
_DRIVE = re.compile(r"[A-Za-z]:/")
_WINDOWS = re.compile(r"\A[A-Za-z]:|\\")
_UNCLEAR = object()


def meets(arguments: Any, when: dict[str, Condition], *, restricts: bool) -> bool:
    """A list meets a condition that restricts by any item, and one that allows by all of them."""
    for name, condition in when.items():
        verdicts = {_judge(value, condition) for value in _values(arguments, name)}
        if not (verdicts - {False} if restricts else verdicts == {True}):
            return False
    return True


def _values(holder: Any, path: str | None) -> list[Any]:
    """None stands for one that is absent."""
    if isinstance(holder, list):
        return [value for item in holder for value in _values(item, path)] or [None]
    if holder is None or path is None:
        return [holder]
    if not isinstance(holder, dict):
        return [_UNCLEAR]
    head, _, rest = path.partition(".")
    if rest and path in holder:  # A name may have dots, but must not hide a nested field.
        found = _values(holder[path], None) + (
            _values(holder[head], rest) if head in holder else []
        )
    else:
        found = _values(holder.get(head), rest or None)
    folded = head.casefold(), path.casefold()
    for key in holder:
        # Some servers, such as those written in Go, read a key in any case.
        if key != head and key.casefold() in folded and key != path:
            return [_UNCLEAR, *found]
    return found


def _judge(value: Any, condition: Condition) -> bool | None:
    if value is None:
        return False
    if value is _UNCLEAR:
        return None
    verdicts: list[bool | None] = []
    is_text, is_number = type(value) is str, type(value) in _NUMBERS
    if condition.one_of is not None:
        verdicts.append(_is_among(value, condition.one_of))
    if condition.matches is not None:
        verdicts.append(searcher(condition.matches)(value) if is_text else None)
    if condition.under is not None:
        verdicts.append(_is_under(value, condition.under) if is_text else None)
    if condition.at_least is not None:
        verdicts.append(value >= _exact(condition.at_least) if is_number else None)
    if condition.at_most is not None:
        verdicts.append(value <= _exact(condition.at_most) if is_number else None)
    return False if False in verdicts else None if None in verdicts else True


def _exact(value: Any) -> Any:
    return Decimal(str(value)) if type(value) in (int, float) else value


def _is_among(value: Any, options: list[Any]) -> bool | None:
    value = _exact(value)
    alike = [option for option in map(_exact, options) if type(option) is type(value)]
    return value in alike if alike else None


def _is_under(path: str, folder: str) -> bool | None:
    """By the text alone, since the server's files may be on another machine."""
    if "\\" in path and not _WINDOWS.search(folder):
        return None  # It parts folders on one system, and is a letter like any other on the rest.
    path, folder = path.replace("\\", "/"), folder.replace("\\", "/")
    if _EXPANDABLE.search(path) or ".." in path.split("/"):
        return None  # Where `..` leads depends on links.
    if _is_absolute(path) != _is_absolute(folder):
        return None
    steps, wanted = _steps(path), _steps(folder)
    if steps[: len(wanted)] == wanted:
        return True
    return None if _folded(steps[: len(wanted)]) == _folded(wanted) else False


def _folded(steps: list[str]) -> str:
    """Some file systems ignore case, and whether an accent is a character of its own."""
    return unicodedata.normalize("NFKD", "/".join(steps)).casefold()


def _is_absolute(path: str) -> bool:
    return path.startswith("/") or _DRIVE.match(path) is not None


def _steps(path: str) -> list[str]:
    return [step for step in posixpath.normpath(path).split("/") if step not in ("", ".")]
