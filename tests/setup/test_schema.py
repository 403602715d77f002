import json
import re

import json5
import jsonschema_rs
import pytest

from mcpyard.config.load import read_config
from mcpyard.config.schema import generate
from mcpyard.wire.errors import ConfigError
from tests.setup.files import client_file, put
from tests.support.programs import ROOT

MANUAL = ROOT / "docs" / "configuration.md"


@pytest.fixture
def schema(run):
    return json.loads(run("schema").stdout)


def test_it_is_current(schema):
    assert schema == generate(), "Run: python -m mcpyard.config.schema"
    jsonschema_rs.meta.validate(schema)


def test_every_key_is_described_and_in_the_manual(schema):
    manual = "\n".join(page.read_text() for page in MANUAL.parent.glob("*.md"))
    for part in [schema, *schema["$defs"].values()]:
        for key, about in part["properties"].items():
            assert about["description"]
            assert re.search(rf"^\| `([^`]*\.)?{re.escape(key)}`", manual, re.MULTILINE), key


def test_the_manuals_example_is_valid(schema, tmp_path):
    example = re.search(r"```jsonc\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    jsonschema_rs.validate(schema, json5.loads(example))
    assert read_config(put(tmp_path / "a.json", example)).warnings == []


def test_a_new_file_points_at_a_copy_beside_it(run, user, home):
    client_file(user, "codex", {"a": {"command": "a", "disabled_tools": ["t"], "enabled": False}})
    run("import")
    document = json.loads((home / "mcp.json").read_text())
    jsonschema_rs.validate(json.loads((home / document["$schema"]).read_text()), document)


@pytest.mark.parametrize(
    ("entry", "settings", "is_right"),
    [
        ({"command": "a", "args": [80], "env": {"A": True}, "prefix": ""}, {}, True),
        ({"url": "${URL}", "type": "streamable-http", "protocol": "2025-11-25"}, {}, True),
        ({"builtin": "system"}, {"clients": {"*": {"previewBytes": 2048}}}, True),
        ({}, {}, False),
        ({"command": "a", "url": "http://a"}, {}, False),
        ({"command": "a", "type": "sse"}, {}, False),
        ({"command": "a", "args": "b"}, {}, False),
        ({"command": "a", "prefix": "a__"}, {}, False),
        ({"command": "a", "protocol": "1"}, {}, False),
        ({"command": "a", "callTimeout": 0}, {}, False),
        ({"command": "a", "sandbox": {}}, {}, True),
        ({"command": "a", "sandbox": {"read": ["."], "maxMemoryMb": 256}}, {}, True),
        ({"command": "a", "sandbox": {"raed": ["."]}}, {}, False),
        ({"command": "a", "sandbox": {"maxProcesses": 0}}, {}, False),
        ({"command": "a", "sandbox": True}, {}, False),
        ({"command": "a", "tools": {"t": {"hnt": ""}}}, {}, False),
        ({"url": "a.example"}, {}, False),
        ({"command": "a"}, {"maxNameLength": 1}, False),
        ({"command": "a"}, {"clients": {"*": {"previewBytes": 1}}}, False),
    ],
)
def test_it_agrees_with_the_reader(schema, tmp_path, entry, settings, is_right):
    document = {"mcpServers": {"a": entry}, **settings}
    assert jsonschema_rs.is_valid(schema, document) == is_right
    path = put(tmp_path / "a.json", document)
    if is_right:
        assert read_config(path).warnings == []
    else:
        with pytest.raises(ConfigError):
            read_config(path)
