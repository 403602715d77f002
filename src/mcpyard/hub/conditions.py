"""Whether a call's arguments meet a rule's conditions.

There are three answers. A value that a test cannot judge, such as a number where text is expected,
counts against the caller: it fits a rule that restricts, and never one that allows. An argument
that is left out is judged by its default, and cannot be judged if its schema declares none.
"""

import posixpath
import re
import unicodedata
from decimal import Decimal
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from mcpyard.config.policy import Condition, searcher
from mcpyard.hub.defaults import Declared

_NUMBERS = (int, float, Decimal)
_SCALARS = (str, bool, *_NUMBERS)
# A server may expand or decode these, and so reach a place that the text does not show.
_EXPANDABLE = re.compile(r"\A[~\s]|\s\Z|://|\Afile:|[\0$]|%[0-9A-Fa-f]{2}")
_DRIVE = re.compile(r"[A-Za-z]:/")
_WINDOWS = re.compile(r"\A[A-Za-z]:|\\")
_UNCLEAR = object()
_ABSENT = object()
_UNKNOWN = object()  # The default of an argument whose schema declares none.


class _Default(Struct):
    """A value that the server may use in place of one that the call does not give."""

    value: Any


def evaluate(
    arguments: Any, name: str, condition: Condition, declared: Declared | None, *, restricts: bool
) -> tuple[bool, bool]:
    """Whether it holds, and whether it goes against the caller only for want of a value.

    A list meets a condition that restricts by any item, and one that allows by all of them.
    """
    if _is_plainly_given(arguments, name):
        verdict = _judge(arguments[name], condition)
        return restricts if verdict is None else verdict, False
    given, assumed = set(), set()
    for value in _values(arguments, name, declared):
        if isinstance(value, _Default):
            assumed.add(_judge(value.value, condition))
        else:
            given.add(_judge(value, condition))
    harmless = {not restricts}
    is_against = bool((given | assumed) - harmless)
    return is_against == restricts, is_against and given <= harmless


def _is_plainly_given(arguments: Any, name: str) -> bool:
    """The usual case, for which `_values` would find just that one value, but slowly."""
    if type(arguments) is not dict or "." in name:
        return False
    value = arguments.get(name)
    is_scalar = type(value) in _SCALARS and value != ""
    return is_scalar and list(map(str.casefold, arguments)).count(name.casefold()) == 1


def _values(holder: Any, path: str | None, declared: Declared | None) -> list[Any]:
    """None stands for no value at all."""
    if holder is _ABSENT or holder is None:
        defaults = _defaults(path, declared)
        if defaults and holder is None:  # A server may keep a null, or take it for an omission.
            defaults.append(_Default(None))
        return defaults + _assumed(path, declared)
    if holder == [] or holder == "":  # Many servers cannot tell these from an omission.
        own = None if holder == [] else holder if path is None else _UNCLEAR
        return [own, *_defaults(path, declared)]
    if isinstance(holder, list):
        return [value for item in holder for value in _values(item, path, declared)]
    if path is None:
        return [holder]
    if not isinstance(holder, dict):
        return [_UNCLEAR]
    members = declared.members if declared else {}
    head, _, rest = path.partition(".")
    found = []
    if rest and (path in holder or path in members):
        found += _values(holder.get(path, _ABSENT), None, members.get(path))
    if not found or head in holder or head in members:  # A name with dots hides no nested field.
        found += _values(holder.get(head, _ABSENT), rest or None, members.get(head))
    folded = head.casefold(), path.casefold()
    for key in holder:
        # Some servers, such as those written in Go, read a key in any case.
        if key != head and key.casefold() in folded and key != path:
            return [_UNCLEAR, *found]
    return found


def _defaults(path: str | None, declared: Declared | None) -> list[_Default]:
    """What the declared defaults of a holder have at the path."""
    if declared is None or not declared.defaults:
        return []
    inside = replace(declared, defaults=[], always_has_default=True)
    values = [value for default in declared.defaults for value in _values(default, path, inside)]
    return [value if isinstance(value, _Default) else _Default(value) for value in values]


def _assumed(path: str | None, declared: Declared | None) -> list[Any]:
    """What an omitted holder has at the path, where no default of its own says so."""
    if declared is None or declared.always_has_default:
        return [] if declared and declared.defaults else [_Default(None)]
    if path is None or (declared.is_list and declared.members):
        return [_Default(_UNKNOWN)]
    return _values({}, path, declared)


def _judge(value: Any, condition: Condition) -> bool | None:
    if value is None or value is _UNKNOWN:
        if None in (condition.one_of or ()):
            return True
        return False if value is None else None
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
        verdicts.append(_exact(value) >= _exact(condition.at_least) if is_number else None)
    if condition.at_most is not None:
        verdicts.append(_exact(value) <= _exact(condition.at_most) if is_number else None)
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
