"""Reading a whole list, however the server pages it."""

import logging

from msgspec import Raw, Struct
from msgspec.structs import replace

from mcpyard.core.call import Call, Handler, result_of
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import field
from mcpyard.wire.methods import LISTS

MAX_PAGES = 1000
MAX_LIST_BYTES = 256 * 1024 * 1024

log = logging.getLogger("mcpyard")


class WholeList(Struct):
    items: list[Raw]
    ttl_ms: int


async def read_list(handler: Handler, call: Call, source: str) -> WholeList:
    """`source` names the server in warnings."""
    key = LISTS[call.method].key
    items: dict[bytes, None] = {}  # A server that ignores cursors repeats its items too.
    cursors: set[str] = set()
    ttls: list[int] = []
    size = 0
    while True:
        page = await result_of(handler, call)
        found = [bytes(item) for item in field(page, key, list[Raw], [])]
        items.update(dict.fromkeys(found))
        size += sum(map(len, found))
        if size > MAX_LIST_BYTES:
            raise MCPError(f"The list of {key} is over the limit of 256 MiB.")
        ttls.append(int(field(page, "ttlMs", float, 0)))
        cursor = field(page, "nextCursor", str)
        if cursor is None:
            break
        if cursor in cursors or len(cursors) >= MAX_PAGES:
            if cursor:  # Some servers mean "no more" by an empty cursor.
                fault = "repeats its cursor" if cursor in cursors else f"has over {MAX_PAGES} pages"
                log.warning("%s: the list of %s %s; it ends here.", source, key, fault)
            break
        cursors.add(cursor)
        call = replace(call, params={"cursor": cursor})
    return WholeList([Raw(item) for item in items], max(min(ttls), 0))
