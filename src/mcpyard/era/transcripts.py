"""Reading raw messages of any revision for what they mean."""

from contextlib import suppress

from mcpyard.era import vocabulary as words
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import Fields, RawFields, field
from mcpyard.wire.jsonrpc import Message

_PROTOCOL_META = frozenset(
    {
        words.PROTOCOL_VERSION,
        words.CLIENT_CAPABILITIES,
        words.CLIENT_INFO,
        words.LOG_LEVEL,
        words.PROGRESS_TOKEN,
    }
)
_PROTOCOL_PARAMS = frozenset({"_meta", "inputResponses", "requestState", "task"})


def own_params(request: Message) -> Fields:
    """What the caller chose to send, without what the protocol added to it."""
    sent: Fields = request.params or {}
    params = {key: value for key, value in sent.items() if key not in _PROTOCOL_PARAMS}
    with suppress(MCPError):
        meta = field(sent, "_meta", RawFields, {})
        if own := {key: value for key, value in meta.items() if key not in _PROTOCOL_META}:
            params["_meta"] = own
    return params
