"""The manual's samples."""

import ast
import re

import mcpyard.agent
from mcpyard.config.reading import read_config
from mcpyard.hub.joining import joined
from mcpyard.store.additions import Additions
from tests.agent.scripted import REPORT, call
from tests.support.programs import ROOT

MANUAL = (ROOT / "docs" / "agents.md").read_text("utf-8")


def samples(language):
    found = re.findall(rf"^```{language}\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL)
    assert found
    return found


def test_the_configurations_are_valid(tmp_path):
    for sample in samples("jsonc"):
        (tmp_path / "mcp.json").write_text(sample)
        config = joined(read_config(tmp_path / "mcp.json"), Additions())
        assert (config.warnings, "agents" in config.servers) == ([], True)


async def test_the_python_runs(models, monkeypatch, capsys):
    part = models.script(call("multiply", a=17, b=23), REPORT)
    models.script(call("reckoner", prompt=part), REPORT, prompt="What is 17 times 23?")
    monkeypatch.setenv("MODEL_URL", models.entry()["baseUrl"])
    monkeypatch.chdir(ROOT)
    [sample] = samples("python")
    await eval(compile(sample, "agents.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {})
    assert capsys.readouterr().out.startswith("completed 391.0\n")
    assert "3.14" in models.requests[-1].prompts[0]
    assert re.findall(r"^\| `([A-Z]\w+)` ", MANUAL, re.MULTILINE) == mcpyard.agent.__all__
