import pytest

from tests.support.programs import Hub


@pytest.fixture(scope="module")
def shared_hub(tmp_path_factory):
    """Runs one hub for all the tests of a module."""
    folder = tmp_path_factory.mktemp("guards")
    hubs = []

    def start(servers, **top_level):
        env = {"MCPYARD_HOME": str(folder / "home")}
        hubs.append(Hub(folder, servers, top_level=top_level, env=env).__enter__())
        hubs[-1].env = env
        return hubs[-1]

    start.folder = folder
    yield start
    for hub in hubs:
        hub.__exit__()
