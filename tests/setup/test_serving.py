"""`serve` on files as people keep them, and on files with mistakes."""

import json

import pytest
import tomlkit

from mcpyard import Client
from mcpyard.config.load import read_config
from tests.setup.files import client_file, put
from tests.support.programs import MCPYARD, mcpyard, scripted

CLEAN = '{"mcpServers": {"é": {"command": "a", "args": ["http://b/*c*/", "d, ]"]}}}'


def serving(path):
    return Client([*MCPYARD, "serve", "--stdio", str(path)], env={"HOME": str(path.parent)})


async def test_a_configuration_is_read_whole(tmp_path):
    """A switch, a variable, VS Code's key and comments are all honoured."""
    on = scripted(
        tools=[{"name": "x", "description": "${HOME}", "inputSchema": {"type": "object"}}]
    )
    off = scripted({"disabled": True}, journal=str(tmp_path / "journal"))
    text = f"""\ufeff// Mine.
    {{"servers": {{
        "on": {json.dumps(on)}, /* in use */
        "off": {json.dumps(off)}, // not now
    }},}}"""
    async with serving(put(tmp_path / "mcp.json", text)) as client:
        tools = {tool.name: tool for tool in await client.list_tools()}
    assert tools["on__x"].description == str(tmp_path)
    assert all(name.startswith("on__") for name in tools)
    assert not (tmp_path / "journal").exists()


async def test_a_toml_file_is_served(tmp_path):
    path = put(tmp_path / "config.toml", tomlkit.dumps({"mcp_servers": {"a": scripted()}}))
    async with serving(path) as client:
        assert "a__pid" in [tool.name for tool in await client.list_tools()]


def test_a_file_of_settings_alone_is_read_and_takes_a_first_server(run, home):
    path = put(home / "mcp.json", {"registry": {"publicReads": True}})
    assert read_config(path).settings.registry.public_reads
    run("add", "a", "--", "b")
    config = read_config(path)
    assert list(config.servers) == ["a"]
    assert config.settings.registry.public_reads


def test_a_mistake_is_one_line_without_a_traceback(tmp_path):
    path = put(tmp_path / "mcp.json", {"mcpServers": {"git": {"command": "a", "args": "-v"}}})
    result = mcpyard("serve", "--stdio", path)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == (
        f'Error: {path}: server "git", key "args": it must be a list, as in ["one", "two"].\n'
    )


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ('"env": {"TOKEN": ["hunter2"]}', 'key "env.TOKEN": it must be text'),
        ('"args": ["a", {}]', 'key "args[1]": it must be text'),
        ('"args": ["\\ud800"]', 'key "args[0]"'),
        ('"callTimeout": 0', 'key "callTimeout": it must be a number, above 0'),
        ('"callTimeout": NaN', 'key "callTimeout"'),
        ('"callTimeout": 1e999', 'key "callTimeout"'),
        ('"maxCalls": 1.5', 'key "maxCalls": it must be a whole number, at least 1'),
        ('"disabled": "later"', 'key "disabled": it must be true or false'),
        ('"type": "pigeon"', '"stdio"'),
        ('"type": "ws"', "transport"),
        ('"type": "http"', 'needs a "url"'),
        ('"url": "http://a"', "exactly one of"),
        ('"protocol": "1999"', '"protocol" must be one of'),
        ('"prefix": "a b"', '"prefix" may hold'),
        ('"tools": {"t": {"disable": true}}', 'key "tools.t": "disable" is not a key'),
        ('"includeTools": "t"', 'key "includeTools"'),
        ('"command": "b"', 'key "command": it is given twice'),
        ('"env": {"A": "1", "A": "2"}', 'key "env.A": it is given twice'),
        ('"sandbox": {"raed": []}', 'Did you mean "read"?'),
        ('"sandbox": true', 'cannot enforce "sandbox"'),
        ('"sandbox": ""', 'cannot enforce "sandbox"'),
        ('"sandbox": {"filesystem": {"denyRead": ["a"]}}', 'cannot enforce "sandbox"'),
        ('"sandbox": {"network": {"allowedDomains": []}}', 'cannot enforce "sandbox"'),
        ('"sandbox": {}, "Sandbox": {}', "given twice"),
        ('"sandbox": {}, "sandboxEnabled": true', 'cannot enforce "sandboxEnabled"'),
        ('"sandboxEnabled": true', 'cannot enforce "sandboxEnabled"'),
    ],
)
def test_a_mistake_names_the_file_the_server_and_the_key(run, tmp_path, keys, words):
    path = put(tmp_path / "a.json", f'{{"mcpServers": {{"git": {{"command": "a", {keys}}}}}}}')
    message = run("serve", path, "--port", 0, status=1).stderr
    assert f'{path}: server "git"' in message
    assert words in message
    assert "hunter2" not in message


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        (f"```json\n{CLEAN}\n```", "Remove the lines"),
        ('{"mcpServers": {}, "tools": {"sandbox": "docker"}}', 'cannot enforce "sandbox"'),
        ("[]", "must hold one object"),
        ('{"mcpServer": {}}', 'write "mcpServers" for "mcpServer"'),
        ('{"mcpServers": null}', '"mcpServers" must be an object'),
        ('{"mcpServers": {}, "bundles": {"my tools": {}}}', "'my tools' must be 1 to 64 letters"),
        ('{"mcpServers": {}, "agents": {"é": {}}}', "'é' must be 1 to 64 letters"),
        (json.dumps({"mcpServers": {}, "bundles": {"b": {"include": ["a" * 1025]}}}), "length"),
        ('{"mcpServers": {"a": {"comand": "b"}}}', 'Did you mean "command"?'),
        ('{"mcpServers": {"a": {"command": "b"}, "a": {"command": "c"}}}', '"a" is given twice'),
        ('{"mcpServers": {}, "mcpServers": {"a": {}}}', '"mcpServers" is given twice'),
        ('{"mcpServers": {"a.b": {"command": "b"}, "a b": {"command": "c"}}}', "the prefix"),
        ('// c\n{"mcpServers": {}\n "b": 1}', "line 3, column 2"),
        ('{"mcpServers": {', "the file ends"),
        ('{"mcpServers": {}} /* open', "text follows"),
        ("{\u201cmcpServers\u201d: {}}", "typographic quote"),
        (r'{"mcpServers": {"a": {"command": "C:\Programs\x.exe"}}}', "each backslash twice"),
        (r'{"mcpServers": {"a": {"command": "C:\Programs"}}}', "each backslash twice"),
        (CLEAN.encode("latin-1"), "is not UTF-8"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        ('{"mcpServers": {}, "policy": [{"match": "*"}]}', 'it needs "action"'),
        ('{"mcpServers": {}, "maxNameLength": 5}', 'key "maxNameLength": it must be a whole'),
        ('{"mcpServers": {}, "clients": {"z*": {"schemas": "x"}}}', 'key "clients.z*.schemas"'),
    ],
)
def test_a_fault_of_the_whole_file_is_explained(run, tmp_path, content, words):
    path = put(tmp_path / "a.json", content)
    message = run("serve", path, "--port", 0, status=1).stderr
    assert str(path) in message
    assert words in message


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "/* a */\r\n" + CLEAN.replace('"]}', "\", // it's b\r\n],}"),
        CLEAN.replace('"command": "a"', "command: 'a'"),
        CLEAN.replace('"command"', '"Command"'),
        CLEAN.replace(' "a"', '\xa0" a "'),
        CLEAN.replace('{"é"', '{"//": "a comment", "é"'),
        CLEAN.replace('{"mcpServers": ', "")[:-1],
        CLEAN.replace('{"é": {', '[{"name": "é", ').replace("}}}", "}]}"),
    ],
)
def test_a_file_as_people_save_it_means_the_same(tmp_path, content):
    config = read_config(put(tmp_path / "a.json", content))
    assert config.servers == read_config(put(tmp_path / "b.json", CLEAN)).servers
    assert config.servers["é"].args == ["http://b/*c*/", "d, ]"]
    assert config.warnings == []


def test_numbers_keep_their_spelling_as_text(tmp_path):
    text = '{"mcpServers": {"a": {"command": "b", "args": [3.10, 80, true], "maxCalls": "2"}}}'
    entry = read_config(put(tmp_path / "a.json", text)).servers["a"]
    assert (entry.args, entry.max_calls) == (["3.10", "80", "true"], 2)


def test_settings_are_read_and_a_stray_key_is_pointed_out(tmp_path):
    document = {"mcpServers": {}, "clients": {"z*": {"handleAfter": 2.5}}, "sesionTimeout": 1}
    config = read_config(put(tmp_path / "a.json", document | {"maxNameLength": 30}))
    assert config.settings.max_name_length == 30
    assert config.settings.clients["z*"].handle_after == 2.5
    [warning] = config.warnings
    assert 'Did you mean "sessionTimeout"?' in warning


def test_what_only_the_client_can_run_is_left_out_with_a_warning(user):
    hub = {"command": "/bin/mcpyard", "args": ["connect"]}
    servers = {"a": {"command": "a"}, "extension": {"settings": {}}, "hub": hub}
    config = read_config(client_file(user, "zed", servers, theme="Dark"))
    assert list(config.servers) == ["a"]
    extension, itself = config.warnings
    assert "only Zed can run" in extension
    assert "mcpyard itself" in itself


def test_another_hub_may_be_a_server_but_not_this_one(tmp_path, monkeypatch):
    monkeypatch.setenv("FOLDER", str(tmp_path))
    path = tmp_path / "a.json"
    files = {
        "this": [str(path)],
        "by a variable": ["${FOLDER}/a.json"],
        "default": ["--bundle", "office"],
        "other": ["--bundle=office", "b.json"],
    }
    servers = {
        k: {"command": "mcpyard", "args": ["serve", "--stdio", *f]} for k, f in files.items()
    }
    assert list(read_config(put(path, {"mcpServers": servers})).servers) == ["other"]


def test_claude_codes_servers_are_those_of_the_user_and_this_project(user, tmp_path):
    projects = {
        str(tmp_path / "project"): {"mcpServers": {"a": {"command": "local"}}},
        "/elsewhere": {"mcpServers": {"b": {"command": "b"}}, "history": ["x" * 99] * 50_000},
    }
    config = read_config(
        client_file(user, "claude-code", {"a": {"command": "a"}}, projects=projects)
    )
    assert {key: entry.command for key, entry in config.servers.items()} == {"a": "local"}
    assert "belongs to the project /elsewhere" in config.warnings[0]


def test_a_key_of_the_other_transport_is_pointed_out(tmp_path):
    servers = {"a": {"command": "a", "headers": {"K": "v"}}, "b": {"url": "http://b", "args": [1]}}
    headers, args = read_config(put(tmp_path / "a.json", {"mcpServers": servers})).warnings
    assert ('"headers" is for a "url"' in headers, '"args" is for a' in args) == (True, True)
