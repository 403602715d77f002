"""The same server on the official SDK, with its defaults but for quiet logs."""

import sys

from mcp.server import MCPServer

server = MCPServer("echo", log_level="WARNING")


@server.tool(structured_output=False)  # As on ours, the text is sent once.
async def echo(text: str) -> str:
    """Return the text."""
    return text


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
