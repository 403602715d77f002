import itertools

import pytest

from tests.support.programs import Hub, kitchen
from tests.support.tokens import new_token

BUNDLES = {
    "office": {"include": ["k__echo", "k__hang", "k__wait_for"]},
    "vault": {"include": ["k__add"]},
}

_numbers = itertools.count()


def hub_in(folder, *flags, **top_level):
    """Hubs in one folder share a database."""
    servers, env = {"k": kitchen(shared=True)}, {"MCPYARD_HOME": str(folder / "home")}
    return Hub(folder, servers, *flags, top_level={"bundles": BUNDLES, **top_level}, env=env)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("access")


@pytest.fixture(scope="module")
def hub(folder):
    with hub_in(folder) as hub:
        yield hub


@pytest.fixture
def mint(hub):
    """Gives a new token's name and secret."""

    def mint(**keys):
        name = f"user-{next(_numbers)}"
        return name, new_token(hub, name, **keys)

    return mint
