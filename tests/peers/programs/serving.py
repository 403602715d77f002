"""What the servers on the two versions of the official Python SDK have in common."""

import asyncio
import socket
import sys

import uvicorn
from pydantic import BaseModel


class Person(BaseModel):
    name: str


def offer_basics(server, context_type):
    begun, cancelled = asyncio.Queue(), asyncio.Queue()

    @server.tool()
    async def count(to: int, context: context_type) -> int:
        for number in range(1, to + 1):
            await context.report_progress(number, to)
        return to

    @server.tool()
    async def hang() -> None:
        begun.put_nowait("begun")
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.put_nowait("cancelled")

    @server.tool()
    async def until(hang_has: str) -> str:
        return await {"begun": begun, "ended": cancelled}[hang_has].get()

    @server.resource(f"{server.name}://shout/{{word}}")
    def shout(word: str) -> str:
        return word.upper()

    @server.prompt()
    def review(topic: str) -> str:
        return f"Review {topic}."


def serve(server):
    """On the transport that the command line names: stdio, http or sse."""
    if sys.argv[1] == "stdio":
        return server.run()
    app = server.sse_app() if sys.argv[1] == "sse" else server.streamable_http_app()
    listening = socket.create_server(("127.0.0.1", 0))
    print(f"serving at http://127.0.0.1:{listening.getsockname()[1]}/mcp", file=sys.stderr)
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)
    return uvicorn.Server(config).run([listening])
