import pytest

from tests.support.programs import NEW, OLD, TOKEN, Hub, kitchen

SECRET = "correct-horse-battery"


@pytest.fixture(scope="package")
def hub(tmp_path_factory):
    """One server of each era."""
    folder = tmp_path_factory.mktemp("monitor")
    servers = {
        "new": kitchen(protocol=NEW, env={"OVEN_KEY": SECRET}),
        "old": kitchen(protocol=OLD),
    }
    top_level = {
        "bundles": {
            "sums": {"include": ["new__add"]},
            "sought": {"include": ["old__add"], "search": True},
        },
        "clients": {"plain*": {"resourcesAsTools": True, "promptsAsTools": True}},
    }
    env = {"MCPYARD_HOME": str(folder / "home"), "MCPYARD_TOKEN": TOKEN}
    with Hub(folder, servers, top_level=top_level, env=env) as running:
        running.env = env
        yield running
