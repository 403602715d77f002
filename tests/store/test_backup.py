"""`mcpyard database backup` and `restore`."""

import json
import shutil
import sqlite3
import stat
import zipfile
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner

from mcpyard import Client, MCPError
from mcpyard.cli.main import main
from mcpyard.config.home import Home
from mcpyard.store.database import Database
from mcpyard.store.tables import last_write
from tests.audit.reading import exported
from tests.support.programs import mcpyard, scripted
from tests.support.tokens import bearer, new_token, revoke

MANIFEST = "mcpyard-backup.json"


def database(*words):
    return CliRunner().invoke(main, ["database", *map(str, words)], prog_name="mcpyard")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.suffix != ".lock"}


@pytest.fixture
def backup(home, tmp_path):
    Database.once(Home.find(), last_write)
    (home / "token").write_text("old")
    assert database("backup", tmp_path / "backup.zip").exit_code == 0
    (home / "token").write_text("new")
    return tmp_path / "backup.zip"


@pytest.mark.slow
async def test_a_running_hub_is_saved_whole_and_stopped_for_a_restore(start_hub, home, tmp_path):
    home.mkdir()
    files = {"token": "owner", "credentials.key": "k" * 40, ".env": "A=1"}
    files["mcp.json"] = '{"mcpServers": {}}'
    for name, text in files.items():
        (home / name).write_text(text)
    hub, file = start_hub({"s": scripted()}), tmp_path / "backup.zip"
    async with hub.client() as client:
        for _ in range(35):
            await client.call_tool("s__pid")
    kept, revoked = new_token(hub, "kept"), new_token(hub, "revoked")
    revoke(hub, "revoked")
    served = hub.config.read_text()

    assert mcpyard("database", "backup", file).returncode == 0
    revoke(hub, "kept")
    later = new_token(hub, "later")
    for changed in (hub.config, *map(home.joinpath, files)):
        changed.write_text("{ }")
    outcome = json.loads(mcpyard("database", "restore", file, "--json").stdout)

    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert (hub.process.wait(), outcome["revivedTokens"]) == (0, ["kept"])
    assert {name: (home / name).read_text() for name in files} == files
    assert hub.config.read_text() == served
    names = [record["name"] for record in exported()]
    assert (names.count("s__pid"), names[-1]) == (35, "mcpyard database restore")
    with closing(sqlite3.connect(Path(outcome["kept"], "mcpyard.db"))) as before:
        assert before.execute("SELECT name FROM tokens").fetchall() == [("later",)]
    hub = start_hub({"s": scripted()})
    async with Client(hub.url, headers=bearer(kept)) as client:
        assert await client.list_tools()
    for token in (revoked, later):
        with pytest.raises(MCPError, match="401"):
            await Client(hub.url, headers=bearer(token)).__aenter__()


def test_the_journal_of_a_killed_hub_is_kept_away_from_the_restored_database(
    backup, home, tmp_path
):
    with closing(sqlite3.connect(home / "mcpyard.db", isolation_level=None)) as live:
        live.execute("DROP TABLE tokens")
        shutil.copy(home / "mcpyard.db-wal", tmp_path / "wal")
    (home / "mcpyard.db").unlink()
    shutil.copy(tmp_path / "wal", home / "mcpyard.db-wal")

    assert database("restore", backup).exit_code == 0

    with closing(sqlite3.connect(home / "mcpyard.db")) as restored:
        assert restored.execute("SELECT * FROM tokens").fetchall() == []
    assert len(list(home.glob("before-restore-*/mcpyard.db-wal"))) == 1


def test_a_damaged_database_is_not_saved_but_is_replaced(backup, home, tmp_path):
    (home / "mcpyard.db").write_bytes(b"Dear diary. " * 100)

    assert "No backup was made" in database("backup", tmp_path / "second.zip").stderr
    assert database("restore", backup).exit_code == 0

    assert not (tmp_path / "second.zip").exists()
    assert next(home.glob("before-restore-*/mcpyard.db")).read_bytes().startswith(b"Dear")
    assert Database.once(Home.find(), last_write)


def test_a_backup_that_cannot_be_used_changes_nothing(backup, home, tmp_path):
    with zipfile.ZipFile(backup) as archive:
        good = {name: archive.read(name) for name in archive.namelist()}
    (tmp_path / "newer.db").write_bytes(good["mcpyard.db"])
    with closing(sqlite3.connect(tmp_path / "newer.db", isolation_level=None)) as newer:
        newer.execute("UPDATE alembic_version SET version_num = '9999'")
    escaping = json.loads(good[MANIFEST])
    escaping["members"].append("../escaped")
    whole, before = backup.read_bytes(), contents(home)
    cases = [
        (whole[:-200], "damaged"),
        (whole[:1000] + bytes(20) + whole[1020:], "damaged"),
        ({"notes.txt": "Hello."}, "was not made by"),
        (good | {MANIFEST: '{"format": 2}'}, "newer mcpyard"),
        (good | {"mcpyard.db": (tmp_path / "newer.db").read_bytes()}, "newer mcpyard"),
        (good | {"mcpyard.db": b"Dear diary. " * 100}, "not a database"),
        ({name: good[name] for name in (MANIFEST, "token")}, "not those that it lists"),
        (good | {MANIFEST: json.dumps(escaping), "../escaped": "x"}, "which no backup does"),
    ]
    for content, complaint in cases:
        if isinstance(content, bytes):
            backup.write_bytes(content)
        else:
            with zipfile.ZipFile(backup, "w") as archive:
                for name, data in content.items():
                    archive.writestr(name, data)

        result = database("restore", backup)

        assert (result.exit_code, complaint in result.stderr) == (1, True), result.output
        assert contents(home) == before


def test_nothing_is_overwritten_or_taken_from_under_another_process(backup, home, monkeypatch):
    before = backup.read_bytes()
    assert "exists" in database("backup", backup).stderr
    assert backup.read_bytes() == before

    with closing(sqlite3.connect(home / "mcpyard.db")) as other:
        other.execute("SELECT * FROM tokens").fetchall()
        assert "another process has" in mcpyard("database", "restore", backup).stderr

    monkeypatch.setenv("MCPYARD_DATABASE_URL", "postgresql://localhost/unused")
    assert "pg_restore" in database("restore", backup).stderr
    assert "pg_dump" in database("backup", backup.with_name("second.zip")).stderr
    assert (home / "token").read_text() == "new"
