"""The library's manual: its samples run, and it names everything that is public."""

import ast
import inspect
import re

import pytest

import mcpyard
import mcpyard.types
from tests.support.programs import ROOT


def page(name):
    return (ROOT / "docs" / name).read_text("utf-8")


@pytest.mark.parametrize("name", ["server.md", "client.md", "migrating.md"])
async def test_the_samples_run_in_order(name, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    samples = re.findall(r"^```python\n(.*?)^```", page(name), re.MULTILINE | re.DOTALL)
    assert samples
    variables = {"__name__": __name__}
    for number, sample in enumerate(samples, 1):
        code = compile(sample, f"{name}, sample {number}", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(running := eval(code, variables)):
            await running


def test_the_lists_of_public_names_are_exact():
    lists = "".join(page(name).split("## Public names")[1] for name in ("server.md", "client.md"))
    public = {*mcpyard.__all__, *mcpyard.types.__all__} - {"__version__"}
    assert set(re.findall(r"`([A-Z]\w+)`", lists)) == public
