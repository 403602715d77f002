"""The manual's Python."""

import ast
import re

import mcpyard.agent
from tests.agent.scripted import REPORT, call
from tests.support.programs import ROOT

MANUAL = (ROOT / "docs" / "agents.md").read_text("utf-8")


async def test_the_python_runs(models, monkeypatch, capsys):
    part = models.script(call("multiply", a=17, b=23), REPORT)
    models.script(call("reckoner", prompt=part), REPORT, prompt="What is 17 times 23?")
    monkeypatch.setenv("MODEL_URL", models.entry()["baseUrl"])
    monkeypatch.chdir(ROOT)
    [sample] = re.findall(r"^```python\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL)
    await eval(compile(sample, "agents.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {})
    assert capsys.readouterr().out.startswith("completed 391.0\n")
    assert "3.14" in models.requests[-1].prompts[0]
    assert re.findall(r"^\| `([A-Z]\w+)` ", MANUAL, re.MULTILINE) == mcpyard.agent.__all__
