"""Middleware that removes email addresses from whatever a server returns.

In mcp.json: "middleware": ["./redact.py:redact"]
"""

import re
from typing import Any

from mcpyard import Call, Handler, InputRequired, MCPError

ADDRESS = re.compile(r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+")


def cleaned(value: Any) -> Any:
    if isinstance(value, str):
        return ADDRESS.sub("[email]", value)
    if isinstance(value, list):
        return [cleaned(item) for item in value]
    if isinstance(value, dict):
        return {key: cleaned(item) for key, item in value.items()}
    return value


def redact(inner: Handler) -> Handler:
    async def handle(call: Call) -> Any:
        try:
            outcome = await inner(call)
        except MCPError as error:
            error.message, error.data = cleaned(error.message), cleaned(error.data)
            raise
        return outcome if isinstance(outcome, InputRequired) else cleaned(outcome)

    return handle
