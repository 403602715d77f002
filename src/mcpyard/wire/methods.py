"""What is known about each method, whatever the revision."""

from typing import Any

from msgspec import Struct

DISCOVER = "server/discover"
LISTEN = "subscriptions/listen"
CALL_TOOL = "tools/call"
GET_PROMPT = "prompts/get"
READ_RESOURCE = "resources/read"
COMPLETE = "completion/complete"
GET_TASK = "tasks/get"
UPDATE_TASK = "tasks/update"
CANCEL_TASK = "tasks/cancel"

ELICIT = "elicitation/create"
SAMPLE = "sampling/createMessage"
LIST_ROOTS = "roots/list"

PROGRESS = "notifications/progress"
LOG = "notifications/message"
CANCELLED = "notifications/cancelled"
ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
RESOURCE_UPDATED = "notifications/resources/updated"

SEPARATOR = "__"  # Between a prefix and a name.
TASKS_EXTENSION = "io.modelcontextprotocol/tasks"
SERVER_INFO = "io.modelcontextprotocol/serverInfo"


class ListKind(Struct, frozen=True):
    method: str
    key: str  # Holds the items in a result.
    identifier: str  # Identifies an item.
    capability: str

    @property
    def changed(self) -> str:
        return f"notifications/{self.capability}/list_changed"


TOOLS = ListKind("tools/list", "tools", "name", "tools")
PROMPTS = ListKind("prompts/list", "prompts", "name", "prompts")
RESOURCES = ListKind("resources/list", "resources", "uri", "resources")
TEMPLATES = ListKind("resources/templates/list", "resourceTemplates", "uriTemplate", "resources")
LISTS = {kind.method: kind for kind in (TOOLS, PROMPTS, RESOURCES, TEMPLATES)}

CHANGE_FILTERS = {kind.changed: f"{kind.capability}ListChanged" for kind in LISTS.values()}
"""For each list-change notification, the key that asks for it in a listen request."""

BASIC_CAPABILITIES: dict[str, Any] = {
    "tools": {"listChanged": True},
    "prompts": {"listChanged": True},
    "resources": {"listChanged": True, "subscribe": True},
    "completions": {},
    "logging": {},
}

MAY_ASK = frozenset({CALL_TOOL, GET_PROMPT, READ_RESOURCE})
CACHEABLE = frozenset({DISCOVER, READ_RESOURCE, *LISTS})
TASK_METHODS = frozenset({GET_TASK, UPDATE_TASK, CANCEL_TASK})
WITHOUT_EFFECTS = CACHEABLE | {GET_PROMPT, COMPLETE, GET_TASK}
