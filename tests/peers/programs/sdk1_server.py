"""A server on version 1 of the official Python SDK, which pushes its questions in mid-call."""

from mcp import types
from mcp.server.fastmcp import Context, FastMCP
from serving import Person, offer_basics, serve

server = FastMCP("sdk1", log_level="WARNING")
offer_basics(server, Context)


@server.tool()
async def greet(context: Context) -> str:
    person = (await context.elicit("Who is there?", Person)).data
    request = types.TextContent(type="text", text=f"Greet {person.name}.")
    reply = await context.session.create_message(
        [types.SamplingMessage(role="user", content=request)],
        max_tokens=20,
        related_request_id=context.request_id,
    )
    return f"{person.name}: {reply.content.text}"


serve(server)
