"""Records as lines of JSON or CSV, in which text can steer neither a terminal nor a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable

import msgspec

from mcpyard.audit.records import Record
from mcpyard.wire.fields import encode

_UNSEEN = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")
_FORMULA = re.compile("\\s*[-=+@\uff0d\uff1d\uff0b\uff20]")


def inert(text: str) -> str:
    """One line, with each control character spelled as JSON would spell it."""
    return _UNSEEN.sub(lambda m: "\\n" if m[0] == "\n" else f"\\u{ord(m[0]):04x}", text)


def json_line(record: Record) -> str:
    return inert(encode(record).decode()) + "\n"


def csv_heading() -> str:
    return _csv(Record.__struct_encode_fields__)


def csv_line(record: Record) -> str:
    cells = msgspec.to_builtins(record)
    for key in ("arguments", "details"):
        cells[key] = encode(cells[key]).decode() if cells[key] else None
    return _csv(_cell(cell) if isinstance(cell, str) else cell for cell in cells.values())


def _cell(text: str) -> str:
    return "'" * bool(_FORMULA.match(text)) + inert(text)


def _csv(cells: Iterable[object]) -> str:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_NONNUMERIC).writerow(cells)
    return line.getvalue()
