"""Why an administrator's request is refused, and reading input so that a fault names its field."""

import re
from typing import Any, TypeVar

import msgspec

from mcpyard.wire.errors import MCPError

T = TypeVar("T")

_PLACE = re.compile(r"(.*?)(?: - at (?:`key` in )?`\$\.?(.*)`)?", re.DOTALL)
_NAMED = re.compile(r"Object (missing required|contains unknown) field `(.*)`", re.DOTALL)


class Invalid(MCPError):
    """The input is wrong. `field` is a path such as `packages[0].identifier`."""

    def __init__(self, field: str, fault: str) -> None:
        super().__init__(f"{field}: {fault}" if field else fault)
        self.field = field


class NotFound(MCPError):
    """There is no such thing."""


class Conflict(MCPError):
    """The input is sound, but clashes with what is there."""


class SourceFailed(MCPError):
    """Another service did not give a usable answer."""


def parsed(text: bytes | str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise Invalid("", f"This cannot be read as JSON: {error}.") from None


def converted(data: Any, kind: type[T], within: str = "", *, strict: bool = True) -> T:
    try:
        return msgspec.convert(data, kind, strict=strict)
    except UnicodeError:
        raise Invalid(within, "it is not valid Unicode.") from None
    except msgspec.ValidationError as error:
        match = _PLACE.fullmatch(str(error))
        assert match
        fault, path = match[1], [within, match[2]]
        if named := _NAMED.fullmatch(fault):
            path.append(named[2][:100])
            fault = "it is required" if named[1].startswith("missing") else "there is no such field"
        raise Invalid(".".join(filter(None, path)), f"{fault[:300]}.") from None
