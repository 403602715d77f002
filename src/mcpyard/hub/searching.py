"""A bundle with `"search": true`: two tools that stand for all of its others."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from mcpyard.core.call import Call, Handler, Outcome, Result, result_of, tool_error
from mcpyard.hub.finding import ToolSearch
from mcpyard.hub.fitting.arguments import ArgumentCheck, UnfitArguments
from mcpyard.hub.view import View
from mcpyard.hub.workspace import Window
from mcpyard.wire.errors import INVALID_PARAMS, MCPError
from mcpyard.wire.fields import Fields, RawFields, encode, field, present, required
from mcpyard.wire.methods import CALL_TOOL, TOOLS

FIND, CALL = "find_tools", "call_tool"
DEFAULT_LIMIT = 5
_SCHEMAS: dict[str, Fields] = {
    FIND: {
        "type": "object",
        "properties": {
            "query": {
                "type": "string",
                "minLength": 1,
                "maxLength": 2000,
                "description": "What the tool should do, in plain words.",
            },
            "limit": {"type": "integer", "minimum": 1, "maximum": 50, "default": DEFAULT_LIMIT},
        },
        "required": ["query"],
    },
    CALL: {
        "type": "object",
        "properties": {
            "name": {"type": "string", "description": f"The name that {FIND} gave."},
            "arguments": {"type": "object", "description": "As the tool's inputSchema asks."},
        },
        "required": ["name"],
        "additionalProperties": False,
    },
}
CHECKS = {name: ArgumentCheck(schema) for name, schema in _SCHEMAS.items()}
# They name no server and give no count, so a client that never lists again is never out of date.
DEFINITIONS: list[Fields] = [
    {
        "name": FIND,
        "description": (
            "Search the many tools that are available but not listed. Search once for each step of "
            f"a task, then run a tool that was found with {CALL}."
        ),
        "inputSchema": _SCHEMAS[FIND],
        "annotations": {"readOnlyHint": True, "openWorldHint": False},
    },
    {"name": CALL, "description": f"Run a tool that {FIND} found.", "inputSchema": _SCHEMAS[CALL]},
]


def search_list(view: View, definitions: Mapping[str, Fields]) -> list[Fields]:
    """What such a bundle lists: the two tools, its pinned ones, and any of the hub's own."""
    patterns = view.selection.pinned if view.selection else []
    offers = view.offers[TOOLS]
    beside = [
        definition
        for name, definition in definitions.items()
        if name not in CHECKS
        and (
            name not in offers
            or any(p.matches(offers[name].key, offers[name].name) for p in patterns)
        )
    ]
    return [*DEFINITIONS, *beside]


class Searching:
    """Stands in front of `inner`, so a call through it meets all that any other call does."""

    def __init__(self, window: Window, inner: Handler, engine: Callable[[], ToolSearch]) -> None:
        self._window = window
        self._inner = inner
        self._engine = engine
        self._page: Any = None
        self._definitions: dict[str, RawFields] = {}

    async def __call__(self, call: Call) -> Outcome:
        if call.method == TOOLS.method:
            return await self._list(call)
        name = field(call.params, "name", str) if call.method == CALL_TOOL else None
        if name not in CHECKS:
            return await self._inner(call)
        try:
            checked = CHECKS[name].apply(call.params.get("arguments"))
        except UnfitArguments as faults:
            return tool_error(f"Invalid arguments for {name}. {faults}")
        arguments = required({"arguments": checked}, "arguments", RawFields)
        return await (self._find if name == FIND else self._call)(call, arguments)

    async def _listed(self, call: Call) -> dict[str, RawFields]:
        """The definitions as this client would be shown them."""
        page = await result_of(self._inner, Call(TOOLS.method, {}, call.caller))
        if page[TOOLS.key] is not self._page:
            self._page = page[TOOLS.key]
            tools = field(page, TOOLS.key, list[RawFields], [])
            self._definitions = {required(tool, "name", str): tool for tool in tools}
        return self._definitions

    async def _list(self, call: Call) -> Result:
        definitions, view = await self._listed(call), self._window.view
        self._engine().prepare(view.searchable)
        return {TOOLS.key: search_list(view, definitions)}

    async def _find(self, call: Call, arguments: Fields) -> Result:
        definitions = await self._listed(call)
        limit = int(field(arguments, "limit", float, DEFAULT_LIMIT))
        query = required(arguments, "query", str)
        found = await self._engine().find(self._window.view.searchable, query, limit)
        tools = [definitions[name] for name in found.names if name in definitions]
        answer = encode(present(tools=tools, mode=found.mode, notice=found.notice))
        return {
            "content": [{"type": "text", "text": answer.decode()}],
            "structuredContent": Raw(answer),
        }

    async def _call(self, call: Call, arguments: Fields) -> Outcome:
        params = {key: value for key, value in call.params.items() if key != "arguments"}
        try:
            return await self._inner(replace(call, params=params | arguments, param_headers=None))
        except MCPError as error:
            if error.code != INVALID_PARAMS or call.state is not None:
                raise
            return tool_error(error.message)  # It is the model that chose the name.
