"""Each scenario runs directly, then through the hub, on one machine and so with the same paths."""

from pathlib import Path

import pytest

from tests.editors.machine import new_machine


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.timeout(600))


@pytest.fixture
def machine(client, tmp_path):
    with new_machine(tmp_path, client) as machine:
        yield machine
