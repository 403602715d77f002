import pytest

from tests.support import peers


@pytest.fixture
def user(tmp_path, monkeypatch):
    """The user's own home folder."""
    (tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    return tmp_path / "user"


@pytest.fixture
def project(user, monkeypatch):
    peers.system_program("bwrap")
    (user / "project").mkdir()
    monkeypatch.chdir(user / "project")
    return user / "project"
