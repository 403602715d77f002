"""Showing raw messages without their secrets, and on stderr if the environment asks."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING

import msgspec

from mcpyard.wire.fields import encode
from mcpyard.wire.text import printable

if TYPE_CHECKING:
    from mcpyard.core.masking import Masker

TRACE_VARIABLE = "MCPYARD_TRACE"
_LONGEST_LINE = 16 * 1024

Echo = Callable[[str, bytes], None]
"""Takes the peer with an arrow, and a message."""


def masked_message(masker: "Masker", data: bytes) -> tuple[str, bool]:
    """Its text, and whether that differs from what was sent. Only a secret makes it differ."""
    text = data.decode(errors="replace")
    try:
        compact = encode(msgspec.json.decode(data))
    except (ValueError, RecursionError):
        masked = masker.text(text)
        return masked, masked != text
    masked = masker.json(msgspec.Raw(compact))
    return (text, False) if masked == compact.decode() else (masked, True)


def environment_masker() -> "Masker":
    from mcpyard.core.masking import Masker

    masker = Masker()
    masker.learn_environment()
    return masker


def wire_log(redact: Callable[[str], str] = str) -> Echo | None:
    """None unless it is asked for. `redact` masks the secrets that the environment lacks."""
    if os.environ.get(TRACE_VARIABLE, "").strip().lower() in ("", "0", "false", "no", "off"):
        return None
    own = environment_masker()

    def echo(peer: str, data: bytes) -> None:
        text = redact(masked_message(own, data)[0])
        if len(text) > _LONGEST_LINE:
            text = f"{text[:_LONGEST_LINE]}…[{len(data)} bytes in all]"
        moment = datetime.now().time().isoformat("milliseconds")
        line = printable(f"{moment} {peer} {text.strip()}").replace("\n", " ")
        with suppress(OSError, ValueError):  # Whoever read our stderr has gone.
            print(line, file=sys.stderr, flush=True)

    return echo
