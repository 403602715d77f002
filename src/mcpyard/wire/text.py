"""Text from outside, made safe to send, store and show: it must not steer a terminal."""

import re

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda m: ascii(m[0])[1:-1], text.replace("\r\n", "\n"))


def well_formed(text: str) -> str:
    """Without the lone surrogates that JSON, paths and command lines carry, and UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="replace").decode()
