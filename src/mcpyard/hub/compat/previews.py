"""Huge results, cut to a preview. The whole is kept for a while, to be read in parts."""

import os
import time
from collections import OrderedDict
from typing import Any
from urllib.parse import parse_qs, urlsplit

from mcpyard.core.call import Result
from mcpyard.wire.errors import ResourceNotFound
from mcpyard.wire.fields import Fields, as_raw, encode, field

SCHEME = "hub://results/"
READ_RESULT = "hub__read_result"
MAX_KEPT_BYTES = 128 * 1024 * 1024
MAX_KEPT = 256
KEPT_SECONDS = 3600


class Previews:
    def __init__(self, replica_id: str = "") -> None:
        self._replica_id = replica_id
        self._kept: OrderedDict[str, tuple[float, bytes]] = OrderedDict()

    def __len__(self) -> int:
        self._forget_old()
        return len(self._kept)

    def shorten(self, result: Result, limit: int) -> Result:
        """Only text is cut. Pictures and sounds are of no use in part."""
        if sum(len(as_raw(result.get(key))) for key in ("content", "structuredContent")) <= limit:
            return result
        blocks = field(result, "content", list[Fields], [])
        texts = [text for block in blocks if (text := _text_of(block)) is not None]
        structured = (
            b"" if "structuredContent" not in result else encode(result["structuredContent"])
        )
        whole = "\n".join(texts).encode()
        if len(whole) <= limit:
            if len(structured) <= limit:
                return result
            whole = b"\n".join(filter(None, [whole, structured]))
        name = self._replica_id + os.urandom(12).hex()
        self._keep(name, whole)
        link = {"type": "resource_link", "uri": SCHEME + name, "name": "The whole result"}
        others = [block for block in blocks if _text_of(block) is None]
        rest = {key: value for key, value in result.items() if key != "structuredContent"}
        return rest | {
            "content": [*self.part(name, 0, limit), link | {"size": len(whole)}, *others]
        }

    def part(self, name: str, offset: int, limit: int) -> list[Fields]:
        whole = self._whole(name.removeprefix(SCHEME))
        start = _boundary(whole, offset)
        stop = _boundary(whole, start + limit)
        note = f"[Bytes {start} to {stop} of {len(whole)}."
        if stop < len(whole):
            note += f' For more, call {READ_RESULT} with id "{name}" and offset {stop}.'
        return [{"type": "text", "text": text} for text in (whole[start:stop].decode(), note + "]")]

    def read(self, uri: str) -> Result:
        """The whole or, with `?offset=…&length=…`, a part."""
        address, query = uri.partition("?")[0], parse_qs(urlsplit(uri).query)
        whole = self._whole(address.removeprefix(SCHEME))
        try:
            start = _boundary(whole, int(query.get("offset", [0])[0]))
            stop = _boundary(whole, start + int(query.get("length", [len(whole)])[0]))
        except ValueError:
            raise ResourceNotFound(uri, "`offset` and `length` must be numbers of bytes.") from None
        return {
            "contents": [{"uri": uri, "mimeType": "text/plain", "text": whole[start:stop].decode()}]
        }

    def _whole(self, name: str) -> bytes:
        self._forget_old()
        if name not in self._kept:
            raise ResourceNotFound(
                SCHEME + name, "That result is no longer kept. Call the tool again."
            )
        return self._kept[name][1]

    def _keep(self, name: str, whole: bytes) -> None:
        self._kept[name] = time.monotonic() + KEPT_SECONDS, whole
        while (
            len(self._kept) > MAX_KEPT
            or sum(len(w) for _, w in self._kept.values()) > MAX_KEPT_BYTES
        ):
            self._kept.popitem(last=False)
        self._forget_old()

    def _forget_old(self) -> None:
        while self._kept and next(iter(self._kept.values()))[0] < time.monotonic():
            self._kept.popitem(last=False)


def _text_of(block: Fields) -> str | None:
    holder: Any = block.get("resource") if block.get("type") == "resource" else block
    text = holder.get("text") if isinstance(holder, dict) else None
    return text if isinstance(text, str) else None


def _boundary(text: bytes, position: int) -> int:
    """The nearest position at or before this one that is not inside a character."""
    position = max(min(position, len(text)), 0)
    while 0 < position < len(text) and text[position] & 0xC0 == 0x80:
        position -= 1
    return position
