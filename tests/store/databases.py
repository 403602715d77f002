"""Fixtures that run a test on SQLite and on PostgreSQL."""

import pytest

from tests.peers.postgres import Postgres

BOTH = ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)]


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


def _variables(request):
    if request.param == "sqlite":
        return {}
    return {"MCPYARD_DATABASE_URL": request.getfixturevalue("postgres").new_database()}


@pytest.fixture(scope="module", params=BOTH)
def store_env(request, tmp_path_factory):
    """The variables of a home and database that a module's tests share."""
    return {"MCPYARD_HOME": str(tmp_path_factory.mktemp("home")), **_variables(request)}


@pytest.fixture(params=BOTH)
def each_database(request, home, monkeypatch):
    """Whatever the test starts uses an empty database of this kind."""
    for name, value in _variables(request).items():
        monkeypatch.setenv(name, value)
    return request.param
