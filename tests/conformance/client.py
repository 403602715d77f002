"""The client that the official conformance suite drives, written on the public API alone.

It does the same in every scenario: lists what the server offers, and uses each thing once.
"""

import asyncio
import json
import os
import sys

from mcpyard import Client, MCPError

METHOD_NOT_FOUND = -32601
EXAMPLES = {"number": 2, "integer": 2, "boolean": True, "string": "example"}


def example_arguments(schema):
    properties = schema.get("properties", {})
    return {
        name: EXAMPLES.get(properties.get(name, {}).get("type"), {})
        for name in schema.get("required", [])
    }


async def main(url):
    given_calls = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}")).get("toolCalls")
    answers = {"on_elicit": lambda request: True, "on_sample": lambda request: "A reply."}
    async with Client(url, roots=["."], **answers) as client:
        tools = await client.list_tools()
        calls = [{"name": t.name, "arguments": example_arguments(t.input_schema)} for t in tools]
        for call in given_calls or calls:
            try:
                await client.call_tool(call["name"], call["arguments"])
            except MCPError as error:
                if error.code != METHOD_NOT_FOUND:  # Some mocks list tools that they cannot call.
                    raise
        if "resources" in client.capabilities:
            for resource in await client.list_resources():
                await client.read_resource(resource.uri)
        if "prompts" in client.capabilities:
            for prompt in await client.list_prompts():
                await client.get_prompt(prompt.name)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[-1]))
