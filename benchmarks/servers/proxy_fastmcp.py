"""FastMCP's proxy in its faster form: one connected client serves every request.

Its arguments are a port, and then a URL or a command.
"""

import asyncio
import sys

from fastmcp import Client
from fastmcp.client.transports import StdioTransport
from fastmcp.server import create_proxy


async def main(port, upstream, *arguments):
    target = upstream if "://" in upstream else StdioTransport(upstream, list(arguments))
    async with Client(target) as client:
        await create_proxy(client).run_async(
            "http", host="127.0.0.1", port=int(port), show_banner=False, log_level="WARNING"
        )


asyncio.run(main(*sys.argv[1:]))
