"""Text that a person is asked to judge. Nothing in it may hide in characters that do not show."""

import json

import msgspec


def visible(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)


def shown_json(data: bytes) -> str:
    return "\n".join(map(visible, msgspec.json.format(data).decode().split("\n")))
