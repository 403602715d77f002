"""Hubs that share a database, and with it their logins."""

import asyncio
import itertools
import threading
import time

import pytest
import sqlalchemy as sa

from mcpyard.config.home import Home
from mcpyard.store.database import Database
from tests.oauth.parties import log_in
from tests.oauth.test_hub import advised, failure, in_process, own_file, whoami
from tests.support.programs import PATIENCE

KEY = "MCPYARD_CREDENTIALS_KEY"


def gathering(count):
    """A barrier that stays open, since a hub's check of its server may come on top of the calls."""
    arrivals, is_full = itertools.count(1), threading.Event()
    return lambda: is_full.set() if next(arrivals) == count else is_full.wait(PATIENCE)


def abandon_lock(home):
    """As a hub that died long ago would leave it."""
    statement = sa.text("UPDATE credentials SET locked_at = 1")
    assert Database.once(Home.find(), lambda c: c.execute(statement).rowcount) == 1


@pytest.mark.slow
async def test_two_hubs_and_their_parallel_calls_refresh_once(
    each_database, server, issuer, start_hub, home, tmp_path
):
    servers = {"notes": {"url": server.url}}
    own_file(home, servers)
    log_in("notes")
    key_file = home / "credentials.key"
    key = {KEY: key_file.read_text()}
    elsewhere = {"MCPYARD_HOME": str(tmp_path / "other")} if each_database == "postgres" else {}
    hubs = [start_hub(None), start_hub(servers, env=key | elsewhere)]
    async with hubs[0].client() as one, hubs[1].client() as other:
        await asyncio.gather(whoami(one), whoami(other))
        issuer.before_refresh = lambda: time.sleep(0.3)  # Time for a second refresh to set out.
        for refreshes in (1, 2):
            issuer.access.clear()
            server.on_refusal = gathering(8)
            assert await asyncio.gather(*map(whoami, [one, other] * 4)) == ["ana"] * 8
            assert len(issuer.grants("refresh_token")) == refreshes
            abandon_lock(home)
        server.on_refusal = lambda: None
        issuer.access.clear()
        issuer.refresh.clear()
        assert "The login to notes has ended. Run `mcpyard login notes`." in await failure(one)

    key_file.unlink()
    assert "the login has ended" in await in_process("login", env=key)
    assert f"another key; set {KEY}" in await in_process("login")
    for env, fault in (({}, "there is no key in"), ({KEY: "k" * 32}, "not encrypted with the key")):
        said = await in_process("doctor", status=1, env=env)
        assert fault in said
        assert f"Set {KEY} {'on every hub' if elsewhere else 'here'}" in said
        assert advised(said) == ["notes"]
    assert not key_file.exists()


async def test_a_renewal_outlasts_an_outage_of_the_database(
    postgres, server, issuer, start_hub, home, monkeypatch
):
    monkeypatch.setenv("MCPYARD_DATABASE_URL", postgres.new_database())
    own_file(home, {"notes": {"url": server.url}})
    log_in("notes")
    hub = start_hub(None)
    async with hub.client() as client:
        await whoami(client)
        asked, may_answer = threading.Event(), threading.Event()
        issuer.before_refresh = lambda: (asked.set(), may_answer.wait(PATIENCE))
        issuer.access.clear()
        call = asyncio.create_task(whoami(client))
        await asyncio.to_thread(asked.wait, PATIENCE)
        with postgres.stopped():
            may_answer.set()
            hub.wait_for("cannot be used")
        assert await call == "ana"
    issuer.access.clear()
    await in_process("doctor")  # Another hub, which has only the database to go by.
    assert len(issuer.grants("refresh_token")) == 2
