import os
import sys
from pathlib import Path

import pytest

from mcpyard import ConnectionFailed
from tests.sandbox.boxes import MISSING, PROBE, READ_ONLY, probe, put, refusal, started
from tests.support import peers
from tests.support.programs import entry

DENIED = "PermissionError"


async def test_only_named_paths_are_there(project, user):
    put(project / "docs/a.txt", "public")
    put(project / "private.txt")
    (project / "docs/way-out").symlink_to(put(user / ".ssh/key"))
    async with started(probe(read=["docs"], write=["./out"])) as box:
        assert await box.read("docs/a.txt") == "public"
        assert await box.write("out/b.txt") == "written"
        unseen = ["private.txt", "docs/way-out", user / ".ssh/key", "/etc/shadow"]
        for path in [*unseen, PROBE.with_name("boxes.py"), f"/proc/{os.getpid()}/environ"]:
            assert await box.read(path) == MISSING, path
        for path in ("docs/a.txt", "new.txt", "/new.txt", "/dev/new", "/usr/lib/new", PROBE):
            assert await box.write(path) == READ_ONLY, path
        assert await box.write("/tmp/of-the-sandbox") == "written"
        assert await box.write(user / ".state") == "written"
        assert "CapEff:\t0000000000000000" in await box.read("/proc/self/status")
        assert await box.value("os.listdir('/proc/self/fd')") == ["0", "1", "2", "3"]
    assert (project / "out/b.txt").read_text() == "x"
    assert not (user / ".state").exists()
    assert not Path("/tmp/of-the-sandbox").exists()


async def test_paths_follow_cwd_variables_and_the_users_own_links(project, user):
    put(user / "disk/data/a.txt", "a")
    put(user / "notes/b.txt", "b")
    put(project / "sub/fixed/c.txt", "c")
    (user / "data").symlink_to("disk/data")
    server = probe(read=["~/data", "${NOTES}", "fixed"], write=["."])
    async with started(server | {"cwd": "sub", "env": {"NOTES": str(user / "notes")}}) as box:
        assert await box.read(user / "data/a.txt") == "a"
        assert await box.read(user / "notes/b.txt") == "b"
        assert await box.write("new.txt") == "written"
        assert await box.write("fixed/c.txt") == READ_ONLY
        assert await box.value("os.listdir('..')") == ["sub"]


@pytest.mark.parametrize("key", ["read", "write"])
async def test_the_hubs_files_are_masked_under_a_named_path(project, user, monkeypatch, key):
    monkeypatch.delenv("MCPYARD_HOME")
    for name in [name for name in os.environ if name.startswith("XDG_")]:
        monkeypatch.delenv(name)
    files = [put(user / f / "mcpyard/token") for f in (".config", ".local/state")]
    files += put(user / "dotfiles/variables", "A=1"), put(project / ".env", "B=2")
    files.append(put(project / "keys/api"))
    (user / ".config/mcpyard/.env").symlink_to(user / "dotfiles/variables")
    server = probe(**{key: ["~", "~/.config/mcpyard/token"]})
    async with started(server | {"envFile": ".env", "env": {"C": "${file:keys/api}"}}) as box:
        assert await box.value("os.environ['B'] + os.environ['C']") == "2secret"
        for file in [*files, project / "mcp.json", user / ".cache/mcpyard/new"]:
            assert await box.read(file) in (MISSING, DENIED), file
            assert await box.write(file) in (READ_ONLY, DENIED), file
            for place in [file, *file.parents[:2]]:
                moved = await box.value(f"os.rename({str(place)!r}, {f'{place}-moved'!r})")
                assert moved is not None, place


async def test_the_home_is_masked_under_the_root(project, home):
    put(home / "token")
    async with started(probe(read=["/", str(home.parent)])) as box:
        assert await box.value("os.path.isdir('/var/lib')")
        assert await box.value(f"os.listdir({str(home)!r}) + os.listdir('/run')") == []


async def test_a_server_is_stopped_when_a_masked_file_is_replaced(project):
    put(project / ".env", "A=1")
    async with started(probe(read=["."]) | {"envFile": ".env"}) as box:
        await box.run(f"import time; path = {str(project / '.env')!r}")
        put(project / "draft", "A=2").replace(project / ".env")
        with pytest.raises(ConnectionFailed, match="so that it can hide the new"):
            await box.run("time.sleep(60)")


async def test_the_hubs_own_code_cannot_be_changed(project):
    async with started(probe(write=[str(Path(sys.prefix).parent)])) as box:
        assert await box.value(f"os.access({str(Path(sys.prefix).parent)!r}, os.W_OK)")
        assert not await box.value(f"os.access({sys.prefix!r}, os.W_OK)")


@pytest.mark.parametrize("key", ["read", "write"])
async def test_a_planted_link_does_not_widen_a_named_path(project, user, key):
    put(user / "private/key")
    (project / "out/a/b").mkdir(parents=True)
    server = probe(write=["out"])
    server["sandbox"].setdefault(key, []).append("out/a/b")
    async with started(server) as box:
        assert await box.value("os.rename('out/a', 'out/moved')") == "OSError"
    (project / "out/a/b").rmdir()
    (project / "out/a/b").symlink_to(user / "private")
    assert f"symbolic link {project}/out/a/b, which the server could" in await refusal(server)


async def test_a_planted_link_does_not_fetch_the_hubs_secrets(project, home):
    (project / ".env").symlink_to(put(home / ".env", "KEY=1"))
    assert "symbolic link" in await refusal(probe(write=["."]) | {"envFile": ".env"})


@pytest.mark.parametrize("forgery", ["link", "shebang", "pyvenv.cfg"])
async def test_a_forged_program_does_not_widen_the_sandbox(project, user, forgery):
    private = put(user / "private/bin/python3", mode=0o755)
    program = put(project / "venv/bin/server", "#!/bin/sh\n", 0o755)
    if forgery == "link":
        program.unlink()
        program.symlink_to(private)
    elif forgery == "shebang":
        program.write_text(f"#!{private}\n")
    else:
        put(project / "venv/pyvenv.cfg", f"home = {private.parent}\n")
    message = await refusal(entry([program], sandbox={"write": ["."]}))
    assert f"{private} by way of a file that the server could change" in message


async def test_the_published_filesystem_server_stays_in_its_paths(project, user):
    put(project / "a.txt", "public")
    server = entry(peers.filesystem("/"), sandbox={"read": ["."], "write": ["./out"]})
    async with started(server) as box:

        async def use(tool, path, **more):
            return await box.client.call_tool(tool, {"path": str(path), **more})

        assert (await use("read_text_file", project / "a.txt")).text == "public"
        assert "ENOENT" in (await use("read_text_file", put(user / "key"))).text
        assert "EROFS" in (await use("write_file", project / "b.txt", content="b")).text
        assert not (await use("write_file", project / "out/b.txt", content="b")).is_error
    assert (project / "out/b.txt").read_text() == "b"
