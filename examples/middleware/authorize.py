"""Middleware that asks an outside service whether each tool call may run.

In mcp.json: "middleware": ["./authorize.py:authorize"]

It posts {"input": {…}} to the address in DECISION_URL and expects {"result": true}, as with Open
Policy Agent's data API. If the service is down, the middleware fails, and so the call is denied.
"""

import os
from typing import Any

import aiohttp

from mcpyard import Call, Handler, ToolError


def authorize(inner: Handler) -> Handler:
    url = os.environ["DECISION_URL"]  # Without it the hub does not start.

    async def handle(call: Call) -> Any:
        if call.method == "tools/call" and call.target:
            facts = {
                "principal": call.caller.principal,
                "server": call.target.server,
                "tool": call.target.name,
                "arguments": call.param("arguments", {}),
            }
            limit = aiohttp.ClientTimeout(total=5)
            async with aiohttp.request(
                "POST", url, json={"input": facts}, timeout=limit, raise_for_status=True
            ) as response:
                decision = await response.json()
            if decision.get("result") is not True:
                raise ToolError(f"{call.caller.principal} may not use {call.target.name} so.")
        return await inner(call)

    return handle
