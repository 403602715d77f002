"""Calls `echo` with a library's client, so that the client itself can be measured.

Its arguments are the library, the era, and a URL or a command. Each line of input asks for a number
of callers and of seconds, and is answered with the latencies.
"""

import asyncio
import json
import sys

from jobs import new_text, repeat
from load import VERSIONS, LoadError


def our_client(era, target):
    from mcpyard import Client

    return Client(target[0] if "://" in target[0] else target, protocol=VERSIONS[era])


def sdk_client(era, target):
    from mcp import Client, StdioServerParameters

    first, *arguments = target
    server = first if "://" in first else StdioServerParameters(command=first, args=arguments)
    return Client(server, mode="legacy" if era == "legacy" else VERSIONS[era])


async def echo(client):
    text = new_text()
    result = await client.call_tool("echo", {"text": text})
    if result.is_error or [block.text for block in result.content] != [text]:
        raise LoadError(f"wrong echo: {str(result)[:300]}")


async def main(library, era, *target):
    async with {"mcpyard": our_client, "mcp": sdk_client}[library](era, target) as client:
        while line := await asyncio.to_thread(sys.stdin.readline):
            print(json.dumps(await repeat(echo, client, *json.loads(line))), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
