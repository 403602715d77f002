"""The official clients, using the published everything, filesystem and git servers in one hub."""

import pytest

from tests.peers.driving import (
    FORM,
    MODEL_REPLY,
    json_from,
    python_client,
    ready_hub,
    text_of,
    typescript_client,
)
from tests.support import peers
from tests.support.programs import NEW, OLD, TOKEN, entry

ONE_TOOL_OF_EACH = {"everything__echo", "files__read_text_file", "git__git_log"}
DOCUMENT = "demo://resource/static/document/features.md"
PAGE = "https://example.com/consent"
CLIENTS = {
    "mcp-2-new": ("auto", NEW),
    "mcp-2-old": ("legacy", OLD),
    "mcp-1-sse": ("sse", OLD),
    "mcp-1-http": ("http", OLD),
    "typescript-stdio": ("stdio", OLD),
}


@pytest.fixture(scope="module")
def hub(tmp_path_factory, project):
    servers = {
        "everything": entry(peers.everything()),
        "files": entry(peers.filesystem(project)),
        "git": entry(peers.git(project)),
    }
    with ready_hub(tmp_path_factory, servers) as hub:
        yield hub


def tour(project):
    def everything(tool, **arguments):
        return ["call_tool", f"everything__{tool}", arguments]

    team = {"type": "ref/prompt", "name": "everything__completable-prompt"}
    return {
        "tools": ["list_tools"],
        "prompts": ["list_prompts"],
        "resources": ["list_resources"],
        "templates": ["list_resource_templates"],
        "echo": everything("echo", message="héllo"),
        "file": ["call_tool", "files__read_text_file", {"path": str(project / "notes.txt")}],
        "log": ["call_tool", "git__git_log", {"repo_path": str(project)}],
        "refused": ["call_tool", "files__read_text_file", {"path": str(project / "absent.txt")}],
        "weather": everything("get-structured-content", location="Chicago"),
        "prompt": ["get_prompt", "everything__args-prompt", {"city": "Oslo"}],
        "document": ["read_resource", DOCUMENT],
        "templated": ["read_resource", "demo://resource/dynamic/text/7"],
        "completion": ["complete", team, {"name": "department", "value": "S"}],
        "slow": everything("trigger-long-running-operation", duration=0.6, steps=3),
        "form": everything("trigger-elicitation-request"),
        "page": everything("trigger-url-elicitation", url=PAGE),
        "sample": everything("trigger-sampling-request", prompt="Six times seven?"),
        "update": ["watch", DOCUMENT, "everything__toggle-subscriber-updates"],
    }


@pytest.fixture(scope="module", params=CLIENTS)
def seen(request, hub, project):
    way, revision = CLIENTS[request.param]
    if way == "stdio":
        seen = typescript_client(hub.config, tour(project))
    else:
        seen = python_client(hub, way, tour(project))
    assert seen["protocol"] == revision
    return seen


def test_it_lists_what_all_three_offer(seen):
    assert {tool["name"] for tool in seen["tools"]["tools"]} >= ONE_TOOL_OF_EACH
    assert "everything__args-prompt" in [prompt["name"] for prompt in seen["prompts"]["prompts"]]
    assert DOCUMENT in [resource["uri"] for resource in seen["resources"]["resources"]]
    templates = [template["uriTemplate"] for template in seen["templates"]["resourceTemplates"]]
    assert "demo://resource/dynamic/text/{resourceId}" in templates


def test_it_calls_a_tool_of_each(seen):
    assert text_of(seen["echo"]) == "Echo: héllo"
    assert text_of(seen["file"]) == "Grüße from the yard\n"
    assert "Keep some notes" in text_of(seen["log"])


def test_a_tool_that_fails_gives_it_the_reason(seen):
    assert seen["refused"]["isError"]
    assert "ENOENT" in seen["refused"]["content"][0]["text"]


def test_it_gets_structured_content(seen):
    assert seen["weather"]["structuredContent"].keys() == {"temperature", "conditions", "humidity"}


def test_it_gets_prompts_resources_and_completions(seen):
    assert "Oslo" in seen["prompt"]["messages"][0]["content"]["text"]
    assert seen["document"]["contents"][0]["text"].startswith("# Everything Server")
    assert seen["templated"]["contents"][0]["text"].startswith("Resource 7:")
    assert seen["completion"]["completion"]["values"] == ["Sales", "Support"]


def test_it_hears_progress(seen):
    # An SDK may drop the last report, which arrives together with the result.
    assert seen["slow"]["progress"][:2] == [[1, 3], [2, 3]]


def test_it_fills_in_a_form(seen):
    (question,) = seen["form"]["questions"]
    assert question["requestedSchema"]["required"] == ["name"]
    assert f"Name: {FORM['name']}" in text_of(seen["form"])


def test_it_agrees_to_open_a_page(seen):
    (question,) = seen["page"]["questions"]
    assert question["url"] == PAGE
    assert "User completed the URL elicitation" in text_of(seen["page"])


def test_it_lends_its_model(seen):
    (question,) = seen["sample"]["questions"]
    assert question["messages"][0]["content"]["text"].endswith("Six times seven?")
    assert MODEL_REPLY in text_of(seen["sample"])


def test_it_hears_of_a_change_to_a_resource(seen):
    assert seen["update"]["uri"] == DOCUMENT


@pytest.mark.parametrize(
    ("path", "era"), [("/mcp", "modern"), ("/mcp", "legacy"), ("/sse", "legacy")]
)
def test_the_inspector_lists_and_calls(path, era, hub, project, tmp_path):
    def inspect(*words):
        command = [*peers.node_program("mcp-inspector"), "--cli", hub.origin + path, *words]
        options = ["--protocol-era", era, "--connect-timeout", "0", "--stored-auth-only"]
        return json_from(
            [*command, *options, "--header", f"Authorization: Bearer {TOKEN}"],
            env=peers.node_environment() | {"HOME": str(tmp_path)},
        )

    listed = inspect("--method", "tools/list")
    log = inspect(
        "--method=tools/call", "--tool-name=git__git_log", "--tool-arg", f"repo_path={project}"
    )

    assert {tool["name"] for tool in listed["tools"]} >= ONE_TOOL_OF_EACH
    assert "Keep some notes" in text_of(log)
