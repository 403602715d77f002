"""Keys, methods and codes that only one era has."""

PROTOCOL_VERSION = "io.modelcontextprotocol/protocolVersion"
CLIENT_CAPABILITIES = "io.modelcontextprotocol/clientCapabilities"
CLIENT_INFO = "io.modelcontextprotocol/clientInfo"
LOG_LEVEL = "io.modelcontextprotocol/logLevel"
SUBSCRIPTION_ID = "io.modelcontextprotocol/subscriptionId"
RELATED_TASK = "io.modelcontextprotocol/related-task"
PROGRESS_TOKEN = "progressToken"  # noqa: S105

VERSION_HEADER = "mcp-protocol-version"
METHOD_HEADER = "mcp-method"
NAME_HEADER = "mcp-name"
SESSION_HEADER = "mcp-session-id"

INITIALIZE = "initialize"
INITIALIZED = "notifications/initialized"
PING = "ping"
SET_LEVEL = "logging/setLevel"
SUBSCRIBE = "resources/subscribe"
UNSUBSCRIBE = "resources/unsubscribe"
TASK_RESULT = "tasks/result"
ROOTS_CHANGED = "notifications/roots/list_changed"
ELICITATION_COMPLETE = "notifications/elicitation/complete"

SESSION_ONLY_METHODS = frozenset(
    {INITIALIZE, PING, SET_LEVEL, SUBSCRIBE, UNSUBSCRIBE, TASK_RESULT, "tasks/list"}
)
CONTINUATIONS = frozenset({"task", "inputResponses", "requestState"})  # Keys in `params`.
STATELESS_ONLY_FIELDS = ("resultType", "ttlMs", "cacheScope")

OLD_RESOURCE_NOT_FOUND = -32002
URL_REQUIRED = -32042
