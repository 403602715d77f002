"""Takes the official Python SDK's client through a plan, and prints what it saw as JSON."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager

import mcp
from mcp import types

plan = json.loads(sys.argv[1])
questions, progress = [], []
updates = asyncio.Queue()


def as_json(model):
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


async def on_elicit(context, params):
    questions.append(as_json(params))
    return types.ElicitResult(
        action="accept", content=None if params.mode == "url" else plan["form"]
    )


async def on_sample(context, params):
    questions.append(as_json(params))
    reply = types.TextContent(type="text", text=plan["reply"])
    return types.CreateMessageResult(role="assistant", content=reply, model="scripted")


async def on_progress(done, total, message):
    progress.append([done, total])


async def on_message(message):
    notification = getattr(message, "root", message)
    if isinstance(notification, types.ResourceUpdatedNotification):
        updates.put_nowait(str(notification.params.uri))


CALLBACKS = {
    "elicitation_callback": on_elicit,
    "sampling_callback": on_sample,
    "message_handler": on_message,
}


@asynccontextmanager
async def version_1():
    from mcp.client.sse import sse_client
    from mcp.client.streamable_http import streamablehttp_client

    transport = sse_client if plan["way"] == "sse" else streamablehttp_client
    async with (
        transport(plan["url"], headers=plan["headers"]) as streams,
        mcp.ClientSession(*streams[:2], **CALLBACKS) as session,
    ):
        yield session, (await session.initialize()).protocolVersion


@asynccontextmanager
async def version_2():
    import httpx2
    from mcp.client.streamable_http import streamable_http_client

    async with httpx2.AsyncClient(headers=plan["headers"], timeout=60) as http:
        transport = streamable_http_client(plan["url"], http_client=http)
        async with mcp.Client(transport, mode=plan["way"], **CALLBACKS) as client:
            yield client, client.protocol_version


async def watch(client, uri, switch):
    """The first update to `uri` once the tool `switch` is on. It is left off."""
    if plan["way"] == "auto":
        async with client.listen(resource_subscriptions=[uri]) as events:
            await client.call_tool(switch, {})
            updated = (await anext(events)).uri
    else:
        await client.subscribe_resource(uri)
        await client.call_tool(switch, {})
        updated = await updates.get()
        await client.unsubscribe_resource(uri)
    await client.call_tool(switch, {})
    return {"uri": updated}


async def take_step(client, method, *arguments):
    if method == "watch":
        return await watch(client, *arguments)
    options = {"progress_callback": on_progress} if method == "call_tool" else {}
    return as_json(await getattr(client, method)(*arguments, **options))


async def main():
    connect = version_1 if plan["way"] in ("sse", "http") else version_2
    async with connect() as (client, protocol):
        seen = {"protocol": protocol}
        for label, step in plan["steps"].items():
            try:
                result = await take_step(client, *step)
            except Exception as error:
                result = {"isError": True, "raised": repr(error)}
            seen[label] = result | {"questions": questions.copy(), "progress": progress.copy()}
            questions.clear()
            progress.clear()
    print(json.dumps(seen))


asyncio.run(main())
