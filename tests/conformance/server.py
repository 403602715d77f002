"""The server that the official conformance suite asks for, written on the public API alone."""

import asyncio
import io
import itertools
import struct
import wave
import zlib
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from mcpyard import Context, MCPError, Server, ToolError
from mcpyard.types import Audio, EmbeddedResource, Image, ResourceContents

server = Server("conformance", version="1.0.0")
numbers = itertools.count()


def one_pixel():
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 8, 2, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"\x00\xff\x00\x00"))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


def silence():
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 1, 8000, 0, "NONE", ""))
        sound.writeframes(b"\x80" * 8)
    return file.getvalue()


def form(**types):
    properties = {name: {"type": kind} for name, kind in types.items()}
    return {"type": "object", "properties": properties, "required": list(types)}


def embedded(uri, text, mime_type="text/plain"):
    return EmbeddedResource(ResourceContents(uri, text=text, mime_type=mime_type))


@server.tool
def test_simple_text() -> str:
    """Returns text."""
    return "This is a simple text response for testing."


@server.tool
def test_image_content() -> Image:
    """Returns an image."""
    return Image(one_pixel(), "image/png")


@server.tool
def test_audio_content() -> Audio:
    """Returns a sound."""
    return Audio(silence(), "audio/wav")


@server.tool
def test_embedded_resource() -> EmbeddedResource:
    """Returns a resource."""
    return embedded("test://embedded-resource", "This is an embedded resource content.")


@server.tool
def test_multiple_content_types():
    """Returns text, an image and a resource."""
    data = embedded(
        "test://mixed-content-resource", '{"test":"data","value":123}', "application/json"
    )
    return ["Multiple content types test:", test_image_content(), data]


@server.tool
def test_error_handling():
    """Always fails."""
    raise ToolError("This tool intentionally returns an error for testing")


@server.tool(name="test_logging_tool")
@server.tool
async def test_tool_with_logging(ctx: Context) -> str:
    """Logs three times."""
    for stage in ("execution started", "processing data", "execution completed"):
        ctx.log(f"Tool {stage}")
        await asyncio.sleep(0.05)
    return "Logged."


@server.tool
async def test_tool_with_progress(ctx: Context) -> str:
    """Reports progress three times."""
    for done in (0, 50, 100):
        ctx.progress(done, 100)
        await asyncio.sleep(0.05)
    return "Finished."


@server.tool
async def test_sampling(prompt: str, ctx: Context) -> str:
    """Asks the model."""
    return f"LLM response: {(await ctx.sample(prompt, max_tokens=100)).text}"


@server.tool
async def test_missing_capability(ctx: Context) -> str:
    """Cannot do without sampling."""
    return (await ctx.sample("Say anything.")).text


@dataclass
class Account:
    username: str
    email: str


@server.tool
async def test_elicitation(message: str, ctx: Context) -> str:
    """Asks the user for an account."""
    return f"User response: {await ctx.elicit(message, Account)}"


@dataclass
class Profile:
    name: str = "John Doe"
    age: int = 30
    score: float = 95.5
    status: Literal["active", "inactive", "pending"] = "active"
    verified: bool = True


@server.tool
async def test_elicitation_sep1034_defaults(ctx: Context) -> str:
    """Asks with a default in every field."""
    answer = await ctx.elicit("Check your profile.", Profile)
    return f"Elicitation completed: action={answer.action}, content={answer.data}"


@server.tool
async def test_elicitation_sep1330_enums(ctx: Context) -> str:
    """Asks with every kind of choice."""
    plain = {"type": "string", "enum": ["option1", "option2", "option3"]}
    titled = [{"const": f"value{n}", "title": f"Choice {n}"} for n in (1, 2, 3)]
    properties = {
        "untitledSingle": plain,
        "titledSingle": {"type": "string", "oneOf": titled},
        "legacyEnum": {"type": "string", "enum": ["opt1", "opt2", "opt3"], "enumNames": [*"ABC"]},
        "untitledMulti": {"type": "array", "items": plain},
        "titledMulti": {"type": "array", "items": {"anyOf": titled}},
    }
    answer = await ctx.elicit("Choose.", {"type": "object", "properties": properties})
    return f"Elicitation completed: action={answer.action}, content={answer.data}"


@server.tool
def test_trigger_tool_change() -> str:
    """Adds a tool."""
    server.tool(test_simple_text, name=f"added_{next(numbers)}")
    return "Added."


@server.tool
def test_trigger_prompt_change() -> str:
    """Adds a prompt."""
    server.prompt(test_simple_prompt, name=f"added_{next(numbers)}")
    return "Added."


@server.tool
def mirrored(region: Annotated[str, msgspec.Meta(extra_json_schema={"x-mcp-header": "Region"})]):
    """Wants its argument in a header too."""
    return region


@server.tool(
    input_schema={
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$defs": {"address": {"$anchor": "addressDef", **form(street="string", city="string")}},
        "properties": {
            **form(name="string", phone="string", email="string")["properties"],
            "address": {"$ref": "#/$defs/address"},
            "contactMethod": {"type": "string", "enum": ["phone", "email"]},
        },
        "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
        "if": {"properties": {"contactMethod": {"const": "phone"}}, "required": ["contactMethod"]},
        "then": {"required": ["phone"]},
        "else": {"required": ["email"]},
        "additionalProperties": False,
    }
)
def json_schema_2020_12_tool(**contact):
    """Has a schema that type hints cannot express."""
    return contact


async def ask_name(ctx, key="user_name"):
    answer = await ctx.elicit("What is your name?", form(name="string"), key=key)
    return answer.data["name"] if answer.data else "stranger"


@server.tool(name="test_streaming_elicitation")
@server.tool(name="test_input_required_result_tampered_state")
@server.tool
async def test_input_required_result_elicitation(ctx: Context) -> str:
    """Greets the user by name."""
    return f"Hello, {await ask_name(ctx)}!"


@server.tool
async def test_input_required_result_sampling(ctx: Context) -> str:
    """Asks the model for a capital."""
    question = "What is the capital of France?"
    return (await ctx.sample(question, max_tokens=100, key="capital_question")).text


@server.tool
async def test_input_required_result_list_roots(ctx: Context) -> str:
    """Names the client's roots."""
    return "Roots: " + ", ".join(root.uri for root in await ctx.roots(key="client_roots"))


@server.tool
async def test_input_required_result_request_state(ctx: Context) -> str:
    """Gets past its question only if the state came back whole."""
    await ctx.elicit("Please confirm", form(ok="boolean"), key="confirm")
    return "state-ok"


@server.tool
async def test_input_required_result_multiple_inputs(ctx: Context) -> str:
    """Asks three questions in one round."""
    name, greeting, roots = await asyncio.gather(
        ask_name(ctx),
        ctx.sample("Generate a greeting", max_tokens=50, key="greeting"),
        ctx.roots(key="client_roots"),
    )
    return f"{greeting.text} {name}, in {len(roots)} roots."


@server.tool
async def test_input_required_result_multi_round(ctx: Context) -> str:
    """Asks one question after another."""
    name = await ask_name(ctx, "step1")
    color = await ctx.elicit("What is your favorite color?", form(color="string"), key="step2")
    return f"{name} likes {color.data}."


@server.tool
async def test_input_required_result_capabilities(ctx: Context) -> str:
    """Asks only what the client can answer."""
    questions = [ask_name(ctx)] if ctx.can("elicit") else []
    questions += [ctx.sample("Say hello.")] if ctx.can("sample") else []
    return f"{len(await asyncio.gather(*questions))} answers."


@server.tool
def greet(name: str) -> str:
    """Never becomes a task."""
    return f"Hello, {name}!"


@server.tool(task="optional")
async def slow_compute(seconds: float, label: str = "") -> str:
    """Takes its time."""
    await asyncio.sleep(seconds)
    return f"Computed {label}."


@server.tool(task="required")
async def failing_job():
    """Fails as a tool."""
    await asyncio.sleep(0.2)
    raise ToolError("The job failed.")


@server.tool(task="optional")
async def protocol_error_job():
    """Fails as a request."""
    raise MCPError("The job broke.")


@server.tool(task="optional")
async def confirm_delete(ctx: Context, filename: str = "a file") -> str:
    """Asks from inside a task."""
    answer = await ctx.elicit(f"Delete {filename}?", form(confirm="boolean"))
    return f"Deleted {filename}." if answer.data and answer.data["confirm"] else "Kept."


@server.tool(task="optional")
async def multi_input(ctx: Context) -> str:
    """Asks two questions at once from inside a task."""
    return " and ".join(await asyncio.gather(ask_name(ctx, "first"), ask_name(ctx, "second")))


@server.tool
async def test_tool_with_task(ctx: Context) -> str:
    """Asks first, and becomes a task after that."""
    name = await ask_name(ctx)
    await ctx.become_task(required=True)
    return f"Hello, {name}!"


@server.resource("test://watched-resource", name="watched")
@server.resource("test://static-text")
def static_text() -> str:
    """Some text."""
    return "This is the content of the static text resource."


@server.resource("test://static-binary", mime_type="image/png")
def static_binary() -> bytes:
    """An image."""
    return one_pixel()


@server.resource("test://template/{id}/data")
def templated(id: str):
    """Data for any id."""
    return {"id": id, "templateTest": True, "data": f"Data for ID: {id}"}


@server.prompt
def test_simple_prompt() -> str:
    """Takes nothing."""
    return "This is a simple prompt for testing."


@server.prompt
def test_prompt_with_arguments(arg1: str, arg2: str) -> str:
    """Repeats its arguments."""
    return f"Prompt with arguments: arg1='{arg1}', arg2='{arg2}'"


@server.completion("test_prompt_with_arguments", "arg1")
def words(typed: str):
    return [word for word in ("paris", "park", "party", "test") if word.startswith(typed)]


@server.prompt
def test_prompt_with_embedded_resource(resourceUri: str):  # noqa: N803
    """Embeds a resource."""
    resource = embedded(resourceUri, "Embedded resource content for testing.")
    return [resource, "Please process the embedded resource above."]


@server.prompt
def test_prompt_with_image():
    """Shows an image."""
    return [test_image_content(), "Please analyze the image above."]


@server.prompt
async def test_input_required_result_prompt(ctx: Context) -> str:
    """Asks before it answers."""
    question = "What context should the prompt use?"
    answer = await ctx.elicit(question, form(context="string"), key="user_context")
    return f"Use this context: {answer.data}"
