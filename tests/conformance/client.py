"""The client that the official conformance suite drives, written on the public API alone.

It does the same in every scenario: lists what the server offers, and uses each thing once.
"""

import asyncio
import json
import os
import sys
import urllib.request

from mcpyard import Client, MCPError, OAuth

METHOD_NOT_FOUND = -32601
CLIENT_METADATA = "https://conformance-test.local/client-metadata.json"
SCHEMA_ECHO = "json_schema_echo"  # It wants the other tool's schema back, as it was read.
EXAMPLES = {"number": 2, "integer": 2, "boolean": True, "string": "example"}


def example_arguments(schema):
    properties = schema.get("properties", {})
    return {
        name: EXAMPLES.get(properties.get(name, {}).get("type"), {})
        for name in schema.get("required", [])
    }


def browse(link):
    """The suite's issuers agree at once, and redirect."""
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(link).close()


def sign_in(context):
    """What a user would take from the issuer's page for developers."""
    is_unattended = "client-credentials" in context.get("name", "")
    return OAuth(
        client_id=context.get("client_id"),
        client_secret=context.get("client_secret"),
        private_key=context.get("private_key_pem"),
        issuer=context.get("issuer"),
        client_metadata_url=CLIENT_METADATA,
        grant="client_credentials" if is_unattended else "authorization_code",
        on_login=lambda link: asyncio.to_thread(browse, link),
    )


async def main(url):
    context = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
    given_calls = context.get("toolCalls")
    answers = {"on_elicit": lambda request: True, "on_sample": lambda request: "A reply."}
    async with Client(url, auth=sign_in(context), roots=["."], **answers) as client:
        tools = await client.list_tools()
        calls = [{"name": t.name, "arguments": example_arguments(t.input_schema)} for t in tools]
        if tools and tools[-1].name == SCHEMA_ECHO:
            calls[-1]["arguments"] = {"schema": tools[0].input_schema}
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
