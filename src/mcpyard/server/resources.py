"""A function as a resource or a template, read whole or in part."""

import inspect
import io
import mimetypes
import re
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import ExitStack, aclosing, closing
from functools import partial
from pathlib import Path
from typing import Any

from mcpyard.core.call import Call, Result
from mcpyard.server.codecs import dump
from mcpyard.server.context import Context
from mcpyard.server.function import Function, InvalidArguments, in_thread
from mcpyard.server.tools import Described, labels
from mcpyard.wire.errors import INVALID_PARAMS, MCPError, ResourceNotFound
from mcpyard.wire.fields import as_raw, field, required
from mcpyard.wire.ranges import RANGE_KEY, Range, RangeCutter, as_contents
from mcpyard.wire.types import Resource, ResourceContents, ResourceTemplate
from mcpyard.wire.uritemplate import UriTemplate

MAX_READ_BYTES = 40 * 1024 * 1024  # As Base64 that is still within the limit on a message.
_CHUNK_BYTES = 256 * 1024
_CLIMBS = re.compile(r"(?:\A|[/\\])\.\.(?:\Z|[/\\])|\x00")
_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:[/\\]")
_TEXT_TYPES = re.compile(r"text/|.*(?:json|xml|yaml|javascript|sql|toml)\b")


class ResourceOptions(Described, total=False):
    mime_type: str
    annotations: dict[str, Any]


class ResourceHandler:
    def __init__(
        self, uri: str, implementation: Callable[..., Any], options: ResourceOptions
    ) -> None:
        self.function = function = Function(implementation)
        self.timeout = options.get("timeout")
        self.template = UriTemplate(uri)
        self._mime_type = options.get("mime_type")
        variables = set(self.template.names)
        needed = {name for name, p in function.parameters.items() if p.default is None}
        if unfilled := needed - (variables - set(self.template.query_names)):
            raise TypeError(
                f"{function.name}: {uri} may not supply `{min(unfilled)}`; give it a default."
            )
        if not function.takes_any and (unused := variables - function.parameters.keys()):
            raise TypeError(f"{function.name} has no parameter for {{{min(unused)}}} in {uri}.")
        described = labels(function, options, ResourceOptions)
        described |= {"mime_type": self._mime_type, "annotations": options.get("annotations")}
        self.definition: Resource | ResourceTemplate = (
            ResourceTemplate(uri_template=uri, **described)
            if variables
            else Resource(uri=uri, **described)
        )

    def _arguments(self, uri: str) -> dict[str, Any]:
        variables = self.template.match(uri) or {}
        for name, value in variables.items():
            # Variables are often joined to a folder, and must not lead out of it.
            whole_path = f"://{{+{name}}}" in self.template.text
            if _CLIMBS.search(value) or (_ABSOLUTE.match(value) and not whole_path):
                reason = f"`{name}` in {uri} must not be an absolute path or contain `..`."
                raise MCPError(reason, INVALID_PARAMS)
        try:
            return self.function.bind({k: as_raw(v) for k, v in variables.items()}, from_text=True)
        except InvalidArguments as fault:
            raise MCPError(f"Invalid URI {uri}. {fault}", INVALID_PARAMS) from None

    async def perform(self, call: Call, context: Context | None) -> Result:
        uri = required(call.params, "uri", str)
        wanted = field(call.meta or {}, RANGE_KEY, Range)
        try:
            value = await self.function(self._arguments(uri), context)
            parts = value if isinstance(value, list) else [value]
            if parts and all(isinstance(part, ResourceContents) for part in parts):
                return {"contents": parts}
            contents = await self._contents(uri, value, wanted or Range("bytes"))
        except (FileNotFoundError, IsADirectoryError):
            raise ResourceNotFound(uri) from None
        return {"contents": [contents], **({"_meta": {RANGE_KEY: wanted}} if wanted else {})}

    async def _contents(self, uri: str, value: Any, wanted: Range) -> ResourceContents:
        mime_type = self._mime_type
        collector = _Collector(wanted)
        if isinstance(value, Path):
            mime_type = mime_type or mimetypes.guess_type(value)[0]
            await in_thread(lambda: collector.take_file(value.open("rb")))
        elif isinstance(value, io.IOBase):
            await in_thread(partial(collector.take_file, value))
        elif isinstance(value, Iterator):
            await in_thread(partial(collector.take_all, value))
        elif isinstance(value, AsyncIterator):
            await collector.take_async(value)
        elif isinstance(value, str | bytes):
            collector.take(value)
        else:
            mime_type = mime_type or "application/json"
            collector.take(dump(value).decode())
        textual = collector.saw_text or bool(_TEXT_TYPES.match(mime_type or ""))
        if mime_type is None and not isinstance(value, bytes):
            textual = True
        return as_contents(uri, b"".join(collector.kept), mime_type, textual=textual)


class _Collector:
    def __init__(self, wanted: Range) -> None:
        self.kept: list[bytes] = []
        self.saw_text = False
        self._wanted = wanted
        self._cutter = RangeCutter(wanted)
        self._size = 0

    def take(self, chunk: str | bytes) -> bool:
        """Whether more is needed."""
        if isinstance(chunk, str):
            self.saw_text, chunk = True, chunk.encode()
        if piece := self._cutter.cut(chunk):
            self.kept.append(piece)
            self._size += len(piece)
        if self._size > MAX_READ_BYTES:
            reason = (
                "That is over the limit of 40 MiB for one read. Ask for a range of lines or bytes."
            )
            raise MCPError(reason, INVALID_PARAMS)
        return not self._cutter.done

    def take_all(self, chunks: Iterable[str | bytes]) -> None:
        with ExitStack() as stack:
            if inspect.isgenerator(chunks):
                stack.enter_context(closing(chunks))
            for chunk in chunks:
                if not self.take(chunk):
                    break

    async def take_async(self, chunks: Any) -> None:
        async with aclosing(chunks):
            async for chunk in chunks:
                if not self.take(chunk):
                    break

    def take_file(self, file: Any) -> None:
        with file:
            if (
                self._wanted.unit == "bytes"
                and file.seekable()
                and not isinstance(file, io.TextIOBase)
            ):
                start = min(self._wanted.start, file.seek(0, io.SEEK_END))
                self._cutter = RangeCutter(self._wanted, file.seek(start))
            while (chunk := file.read(_CHUNK_BYTES)) and self.take(chunk):
                pass
