import subprocess

import pytest

from tests.support import peers


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A git repository with `notes.txt`, in one commit."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "notes.txt").write_text("Grüße from the yard\n", encoding="utf-8")
    git = [peers.system_program("git"), "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], ["commit", "--message", "Keep some notes"]):
        subprocess.run([*git, *words], cwd=folder, env={}, check=True, capture_output=True)
    return folder
