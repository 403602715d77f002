"""What a client's methods return: typed and cached results, tasks, and changes."""

import asyncio
import logging
import time
from collections import OrderedDict
from typing import Any, Literal, Self, TypeVar, cast

import msgspec
from msgspec import Raw, Struct

from mcpyard.client.callbacks import typed
from mcpyard.core.call import Call, Handler, Result, result_of
from mcpyard.core.questions import Answerer, follow_task, task_call
from mcpyard.core.subscriptions import MAX_WATCHED
from mcpyard.wire import methods
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import Fields, field
from mcpyard.wire.ranges import RANGE_KEY, Range, RangeCutter, as_contents
from mcpyard.wire.types import (
    Content,
    ResourceContents,
    ResourceResult,
    TaskState,
    Text,
    ToolResult,
)

T = TypeVar("T")

log = logging.getLogger("mcpyard")

Key = tuple[str, str]  # The method, and the URI if there is one.
ChangeKind = Literal["tools", "prompts", "resources", "resource"]

MAX_ENTRIES = 512
MAX_BYTES = 64 * 1024 * 1024
_MAX_UNREAD = 4 * MAX_WATCHED


def listed(items: list[Raw], kind: type[T]) -> list[T]:
    readable = []
    for item in items:
        try:
            readable.append(typed(item, kind))
        except MCPError as error:
            log.warning("%s It is left out: %.80s", error.message, bytes(item).decode())
    return readable


def tool_result(result: Result) -> ToolResult:
    try:
        return typed(result, ToolResult)
    except MCPError:
        blocks = [_block(raw) for raw in field(result, "content", list[Raw], [])]
        return typed({**result, "content": blocks}, ToolResult)


def _block(raw: Raw) -> Any:
    """Content of a type that is newer than this library is kept, as its JSON."""
    try:
        return msgspec.json.decode(raw, type=Content)
    except msgspec.DecodeError:
        return Text(bytes(raw).decode())


def resource_result(result: Result, wanted: Range | None) -> ResourceResult:
    read = typed(result, ResourceResult)
    if wanted and RANGE_KEY not in (read.meta or {}):
        read.contents = [_cut(part, wanted) for part in read.contents]
    return read


def _cut(part: ResourceContents, wanted: Range) -> ResourceContents:
    data = RangeCutter(wanted).cut(part.blob or (part.text or "").encode())
    return as_contents(part.uri, data, part.mime_type, textual=part.text is not None)


def as_range(lines: int | range | None, byte_range: range | None) -> Range | None:
    if lines is not None and byte_range is not None:
        raise ValueError("Give either lines or byte_range.")
    span = range(lines) if isinstance(lines, int) else byte_range if lines is None else lines
    if span is None:
        return None
    if span.step != 1 or span.start < 0 or span.stop < 0:
        raise ValueError("A range counts up from zero, in steps of one.")
    return Range("bytes" if lines is None else "lines", span.start, span.stop)


class ResultCache:
    def __init__(self) -> None:
        self.generation = 0
        """Moves on at each invalidation, so that a result fetched before one is not kept."""
        self._entries: OrderedDict[Key, tuple[float, int, Any]] = OrderedDict()
        self._size = 0

    def get(self, key: Key) -> Any:
        entry = self._entries.get(key)
        if entry is None or entry[0] <= time.monotonic():
            return None
        self._entries.move_to_end(key)
        return entry[2]

    def put(self, key: Key, value: Any, size: int, ttl_ms: float, generation: int) -> None:
        if generation != self.generation:
            return
        self._drop(key)
        self._entries[key] = time.monotonic() + ttl_ms / 1000, size, value
        self._size += size
        while len(self._entries) > MAX_ENTRIES or self._size > MAX_BYTES:
            self._drop(next(iter(self._entries)))

    def invalidate(self, notification: str, params: Fields) -> None:
        self.generation += 1
        if notification == methods.RESOURCE_UPDATED:
            self._drop((methods.READ_RESOURCE, field(params, "uri", str, "")))
        for kind in methods.LISTS.values():
            if kind.changed == notification:
                self._drop((kind.method, ""))

    def clear(self) -> None:
        self.generation += 1
        self._entries.clear()
        self._size = 0

    def _drop(self, key: Key) -> None:
        if entry := self._entries.pop(key, None):
            self._size -= entry[1]


class Task:
    """`id` is None if the server answered at once, instead of starting a task."""

    def __init__(self, handler: Handler, call: Call, answer: Answerer, begun: str | Result) -> None:
        self.id = begun if isinstance(begun, str) else None
        self._begun = begun
        self._handler = handler
        self._call = call
        self._answer = answer

    async def state(self) -> TaskState:
        if self.id is None:
            return TaskState("", "completed", "", "")
        call = task_call(self._call, methods.GET_TASK, self.id)
        return typed(await result_of(self._handler, call), TaskState)

    async def result(self) -> ToolResult:
        """Wait for the end, answering questions on the way. Giving up leaves the task running."""
        if not isinstance(self._begun, str):
            return tool_result(self._begun)
        return tool_result(await follow_task(self._handler, self._call, self._begun, self._answer))

    async def cancel(self) -> None:
        if self.id is not None:
            await self._handler(task_call(self._call, methods.CANCEL_TASK, self.id))


class Change(Struct, frozen=True):
    """A list has changed, or with the kind `resource`, the resource at `uri`."""

    kind: ChangeKind
    uri: str | None = None


class ChangeStream:
    """A change that is announced again before it was read is delivered once."""

    def __init__(self) -> None:
        self._unread: dict[Change, None] = {}
        self._wakeup = asyncio.Event()
        self._ended = False
        self._error: MCPError | None = None

    def receive(self, method: str, params: Fields) -> None:
        if method == methods.RESOURCE_UPDATED:
            change = Change("resource", field(params, "uri", str))
        elif method in methods.CHANGE_FILTERS:
            change = Change(cast(ChangeKind, method.split("/")[1]))
        else:
            return
        if len(self._unread) < _MAX_UNREAD:
            self._unread[change] = None
            self._wakeup.set()

    def end(self, error: MCPError | None) -> None:
        self._ended, self._error = True, error
        self._wakeup.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Change:
        while not self._unread:
            if self._ended:
                raise self._error or StopAsyncIteration
            self._wakeup.clear()
            await self._wakeup.wait()
        change = next(iter(self._unread))
        del self._unread[change]
        return change
