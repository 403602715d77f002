"""A server on version 2 of the official Python SDK, which asks in the way of either era."""

from typing import Annotated

from mcp import types
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve, Sample
from serving import Person, offer_basics, serve

server = MCPServer("sdk2", log_level="WARNING")
offer_basics(server, Context)


def ask_name() -> Elicit[Person]:
    return Elicit("Who is there?", Person)


def ask_model(person: Annotated[Person, Resolve(ask_name)]) -> Sample:
    request = types.TextContent(type="text", text=f"Greet {person.name}.")
    return Sample([types.SamplingMessage(role="user", content=request)], max_tokens=20)


@server.tool()
def greet(
    person: Annotated[Person, Resolve(ask_name)],
    reply: Annotated[types.CreateMessageResult, Resolve(ask_model)],
) -> str:
    return f"{person.name}: {reply.content.text}"


serve(server)
