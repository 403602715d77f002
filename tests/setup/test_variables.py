"""What a server is started with."""

import os

import pytest

from mcpyard.config.home import Home
from mcpyard.config.launch import Launch, learn_secrets
from mcpyard.config.load import read_config
from mcpyard.core.masking import Masker
from mcpyard.wire.errors import ConfigError
from tests.setup.files import put


@pytest.fixture
def target(tmp_path):
    def target(**keys):
        path = put(tmp_path / "a.json", {"mcpServers": {"a": {"command": "b", **keys}}})
        return Launch(path, "a", read_config(path).servers["a"], os.getcwd(), Home.find()).target()

    return target


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("${SET}/${env:SET}", "1/1"),
        ("${UNSET:-a}${SET:-b}", "a1"),
        ("${UNSET:-${SET}}", "1"),
        ("$${SET} $SET", "${SET} $SET"),
        ("${workspaceFolderBasename}${/}", "project/"),
        ("${input:api-key:-none}", "none"),
    ],
)
def test_references(target, monkeypatch, written, meant):
    monkeypatch.setenv("SET", "1")
    assert target(args=[written]).place.argv == ("b", meant)


def test_an_env_file_adds_to_the_environment_and_its_secrets_are_masked(target, tmp_path):
    lines = '\ufeffexport API_KEY="pa${ss} word"\r\n# no\r\nA=file\r\nB=file # remark\r\n'
    put(tmp_path / "project" / ".env", lines)
    started = target(envFile="${workspaceFolder}/.env", env={"A": "${B}+"}, args=["${A}"])
    assert started.place.env == {"API_KEY": "pa${ss} word", "A": "file+", "B": "file"}
    assert started.place.argv == ("b", "file+")
    assert started.masker.text("is pa${ss} word") == "is ***"


def test_a_file_and_an_input_give_their_values_as_secrets(target, user, home):
    put(user / "key", "from-the-file\n")
    put(home / ".env", "MCPYARD_INPUT_GITHUB_PAT=from-the-input\nOTHER=unused\n")
    started = target(env={"A": "${file:~/key}", "B": "${input:github-pat}"})
    assert started.place.env == {"A": "from-the-file", "B": "from-the-input"}
    assert started.masker.text("from-the-file from-the-input") == "*** ***"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"args": ["${UNSET}"]}, 'key "args": the variable UNSET is not set'),
        ({"env": {"A": "${input:pat}"}}, "MCPYARD_INPUT_PAT is not set"),
        ({"env": {"A": "${file:none}"}}, 'key "env.A": .*none cannot be read'),
        ({"env": {"A": "${file:.}"}}, "not a regular file"),
        ({"args": ["${config:x}"]}, "no value for"),
        ({"envFile": "none"}, 'key "envFile": .*none cannot be read'),
    ],
)
def test_what_has_no_value_is_explained(target, keys, words):
    with pytest.raises(ConfigError, match=f'a.json: server "a", .*{words}'):
        target(**keys)


def test_a_line_that_cannot_be_read_is_named_once_and_not_shown(target, tmp_path, caplog):
    path = put(tmp_path / "project" / ".env", "A=1\n\nthe key hunter2\nB=2\n")
    for _ in range(2):
        assert target(envFile=".env").place.env == {"A": "1", "B": "2"}
    assert [text.partition(" is ")[0] for text in caplog.messages] == [f"{path}, line 3"]
    assert "hunter2" not in caplog.text


def test_every_secret_of_the_configuration_is_known_for_masking(tmp_path):
    (tmp_path / "more.env").write_text("WORD=of-a-client")
    oauth = {"clientId": "a", "clientSecret": "${WORD}"}
    keys = {
        "mcpServers": {"a": {"url": "http://localhost", "envFile": "more.env", "oauth": oauth}},
        "models": {"m": {"apiKey": "of-a-model", "headers": {"api-key": "of-a-gateway"}}},
        "agents": {
            "b": {
                "url": "http://localhost",
                "headers": {"X-Unset-Key": "${UNSET}", "Authorization": "Token of-an-agent"},
            }
        },
    }
    config = read_config(put(tmp_path / "a.json", keys))
    learn_secrets(masker := Masker(), config, Home.find(), str(tmp_path))
    assert masker.known("of-a-client of-a-model of-a-gateway of-an-agent") == "*** *** *** ***"
