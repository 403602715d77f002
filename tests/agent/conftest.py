import time

import pytest

from tests.agent.scripted import Models
from tests.store.databases import each_database, postgres  # noqa: F401
from tests.support.programs import MCPYARD, PATIENCE, ROOT, entry


@pytest.fixture(scope="session")
def models():
    with Models() as models:
        yield models


class Ledger:
    def __init__(self, folder):
        self._file = folder / "ledger"
        self._file.touch()
        program = ROOT / "tests" / "agent" / "programs" / "ledger.py"
        self.server = entry([*MCPYARD, "run", program], env={"LEDGER": str(self._file)})

    @property
    def entries(self):
        return self._file.read_text().splitlines()

    def write(self, text):
        with self._file.open("a") as file:
            file.write(f"{text}\n")

    def wait_for(self, *wanted):
        deadline = time.monotonic() + PATIENCE
        while not set(wanted) <= set(self.entries):
            assert time.monotonic() < deadline, self.entries
            time.sleep(0.02)


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path)
