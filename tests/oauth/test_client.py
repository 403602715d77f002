"""Signing in from the library."""

import ast
import asyncio
import json
import re
import stat
import subprocess
import sys
import threading
from contextlib import nullcontext
from urllib.error import HTTPError

import pytest
from joserfc.jwk import ECKey, RSAKey

from mcpyard import Client, ClientGroup, ConnectionFailed, MCPError, OAuth
from tests.access.issuer import Provider
from tests.oauth.parties import Issuer, Site, browse, landing_of
from tests.support.programs import NEW, OLD, PATIENCE, ROOT, write_config

SECRET = "a secret: +/=%é"


def person(**options):
    return OAuth(on_login=lambda link: asyncio.to_thread(browse, link), **options)


def robot(issuer, /, **options):
    issuer.clients["robot"] = SECRET
    return OAuth(
        **{"client_id": "robot", "client_secret": SECRET} | options, grant="client_credentials"
    )


async def whoami(client):
    return (await client.call_tool("whoami")).text


async def visit(server, auth):
    async with Client(server.url, auth=auth) as client:
        return await whoami(client)


async def test_a_login_is_kept_in_a_private_folder(server, issuer, tmp_path):
    folder = tmp_path / "logins"
    assert await visit(server, person(storage=folder)) == "ana"
    assert await visit(server, person(storage=folder)) == "ana"
    (request,) = issuer.asked("/authorize")
    assert (request.fields["scope"], request.fields["resource"]) == ("read", server.url)
    assert {stat.S_IMODE(file.stat().st_mode) for file in folder.glob("*.json")} == {0o600}


async def test_no_timeout_runs_while_a_person_logs_in(server):
    async def slowly(link):
        await asyncio.sleep(0.5)
        return landing_of(link)

    async with Client(server.url, auth=OAuth(on_login=slowly)) as client:
        assert (await client.call_tool("write", timeout=0.4)).text == "ana"


async def test_parallel_calls_share_one_step_up(server, issuer):
    async with Client(server.url, auth=person()) as client:
        await asyncio.gather(*(client.call_tool("write") for _ in range(8)))
    assert [r.fields["scope"] for r in issuer.asked("/authorize")] == ["read", "read write"]


async def test_parallel_calls_spend_a_refresh_token_once(server, issuer):
    async with Client(server.url, auth=person()) as client:
        issuer.access.clear()
        server.on_refusal = threading.Barrier(8, timeout=PATIENCE).wait
        assert await asyncio.gather(*(whoami(client) for _ in range(8))) == ["ana"] * 8
    assert len(issuer.grants("refresh_token")) == len(issuer.asked("/authorize")) == 1


async def test_clients_that_share_a_folder_spend_it_once(server, issuer, tmp_path):
    async with (
        Client(server.url, auth=person(storage=tmp_path)) as one,
        Client(server.url, auth=person(storage=tmp_path)) as other,
    ):
        issuer.access.clear()
        server.on_refusal = threading.Barrier(2, timeout=PATIENCE).wait
        await asyncio.gather(whoami(one), whoami(other))
    assert len(issuer.grants("refresh_token")) == len(issuer.asked("/authorize")) == 1


async def test_a_token_is_renewed_before_the_server_refuses_it(server, issuer):
    issuer.lifetime, auth = 0.001, person()
    await visit(server, auth)
    issuer.lifetime, refusals = 3600, []
    issuer.access.clear()
    server.on_refusal = lambda: refusals.append(1)
    assert await visit(server, auth) == "ana"
    assert not refusals


async def test_giving_up_on_a_call_does_not_lose_the_refresh_token(server, issuer):
    auth, asked, may_answer = person(), threading.Event(), threading.Event()
    issuer.before_refresh = lambda: (asked.set(), may_answer.wait(PATIENCE))
    async with Client(server.url, auth=auth) as client:
        issuer.access.clear()
        call = asyncio.create_task(whoami(client))
        await asyncio.to_thread(asked.wait, PATIENCE)
        call.cancel()
        await asyncio.wait([call])
        may_answer.set()
    assert await visit(server, auth) == "ana"
    assert len(issuer.asked("/authorize")) == 1


async def test_an_outage_keeps_the_login_and_a_revocation_ends_it(server, issuer):
    async with Client(server.url, auth=person()) as client:
        issuer.access.clear()
        working = issuer.pages["/token"]
        for status, body in ((503, "Back soon."), (429, {"error": "rate_limited"})):
            issuer.pages["/token"] = (status, body)
            with pytest.raises(ConnectionFailed, match=f"a token: it answered HTTP {status}"):
                await whoami(client)
        issuer.pages["/token"], issuer.person = working, "bo"
        assert await whoami(client) == "ana"
        issuer.access.clear()
        issuer.refresh.clear()
        assert await whoami(client) == "bo"


async def test_a_token_endpoint_that_has_moved_leads_to_a_new_login(server, issuer):
    async with Client(server.url, auth=person()) as client:
        issuer.pages["/moved"], issuer.person = issuer.pages.pop("/token"), "bo"
        issuer.metadata["token_endpoint"] = f"{issuer.origin}/moved"
        issuer.access.clear()
        assert await whoami(client) == "bo"


async def test_a_renewal_that_could_not_be_saved_is_not_forgotten(server, issuer):
    class Flaky(dict):
        is_full = False

        async def load(self, key):
            return self.get(key)

        async def save(self, key, text):
            if self.is_full:
                raise MCPError("No room.")
            self[key] = text

        def lock(self, key):
            return nullcontext()

    storage = Flaky()
    async with Client(server.url, auth=person(storage=storage)) as client:
        storage.is_full = True
        issuer.access.clear()
        with pytest.raises(ConnectionFailed, match="No room"):
            await whoami(client)
        storage.is_full = False
        issuer.access.clear()
        await whoami(client)
    assert len(issuer.asked("/authorize")) == 1


@pytest.mark.parametrize(
    ("part", "change", "words"),
    [
        ("answer", {"error": "access_denied", "error_description": "No\x1b\nway"}, "denied No way"),
        ("answer", {"iss": "https://other.example", "error": "believe_me"}, "not name the issuer"),
        ("answer", {"iss": None}, "not name the issuer"),
        ("metadata", {"issuer": "https://other.example"}, "calls itself"),
        ("metadata", {"code_challenge_methods_supported": ["plain"]}, "PKCE"),
        ("metadata", {"registration_endpoint": None}, "give its client id"),
        ("metadata", {"authorization_endpoint": "file:///nothing"}, "not a plain http"),
        ("metadata", {"token_endpoint": 7}, "publishes no metadata"),
        ("resource", {"resource": "https://other.example/mcp"}, "wants a token for"),
    ],
)
async def test_what_is_unsafe_or_refused_gets_no_token(server, issuer, part, change, words):
    {"answer": issuer.answer, "metadata": issuer.metadata, "resource": server.metadata}[
        part
    ].update(change)
    with pytest.raises(ConnectionFailed, match=words):
        await visit(server, person())
    assert len(issuer.asked("/authorize")) <= 1
    assert not issuer.asked("/token")


@pytest.mark.parametrize(
    "answer", ["<html>", [], {"access_token": "a\r\nb: c"}, "[" * 100_000], ids=len
)
async def test_an_answer_that_is_no_token_is_explained(server, issuer, answer):
    issuer.pages["/token"] = (200, answer)
    with pytest.raises(ConnectionFailed, match="its answer cannot be used"):
        await visit(server, person())


async def test_a_stray_visit_to_the_redirect_does_not_end_the_wait(server):
    def wander(link):
        landing = landing_of(link)
        with pytest.raises(HTTPError, match="400") as refusal:
            browse(re.sub("code=.*state=", "code=stray&state=x", landing))
        refusal.value.close()
        browse(landing)

    assert (
        await visit(server, OAuth(on_login=lambda link: asyncio.to_thread(wander, link))) == "ana"
    )


async def test_a_web_application_returns_where_the_browser_landed(server, issuer):
    uri = "https://app.example/back"
    assert await visit(server, OAuth(redirect_uri=uri, on_login=landing_of)) == "ana"
    assert json.loads(issuer.asked("/register")[0].body)["application_type"] == "web"
    with pytest.raises(ConnectionFailed, match="full URL must be given"):
        await visit(server, OAuth(redirect_uri=uri, on_login=lambda link: None))
    with pytest.raises(ConnectionFailed, match="Free that port"):
        await visit(server, person(redirect_uri=f"{issuer.origin}/taken"))


async def test_closing_the_client_ends_the_wait_for_a_person(server):
    links = asyncio.Queue()
    client = Client(server.url, auth=OAuth(on_login=links.put_nowait))
    opening = asyncio.create_task(client.__aenter__())
    link = await links.get()
    await client.close()
    with pytest.raises(MCPError, match="closed"):
        await opening
    with pytest.raises(OSError, match="refused"):
        await asyncio.to_thread(browse, link)


@pytest.mark.parametrize("method", ["client_secret_basic", "client_secret_post"])
async def test_client_credentials_with_a_secret(server, issuer, method):
    issuer.metadata["token_endpoint_auth_methods_supported"] = [method]
    async with Client(server.url, auth=robot(issuer)) as client:
        issuer.access.clear()
        assert (await client.call_tool("write")).text == "robot"
    asked = issuer.grants("client_credentials")
    assert [form["scope"] for form in asked] == ["read", "read", "read write"]
    assert ("client_secret" in asked[0]) == method.endswith("post")


@pytest.mark.parametrize("kind", [ECKey, RSAKey])
async def test_client_credentials_with_a_key(server, issuer, kind):
    issuer.public_key = kind.generate_key()
    pem = issuer.public_key.as_pem(private=True).decode()
    assert await visit(server, robot(issuer, client_secret=None, private_key=pem)) == "robot"
    with pytest.raises(ConnectionFailed, match="must be the text of a PEM file"):
        await visit(server, robot(issuer, client_secret=None, private_key="key.pem"))


async def test_logging_in_to_a_hub_on_every_transport_and_in_both_eras(start_hub, cleanup):
    provider = cleanup.enter_context(Provider())
    auth = {"issuer": provider.url, "grants": [{"scope": "all", "bundles": ["*"]}]}
    hub = start_hub({"system": {"builtin": "system"}}, top_level={"auth": auth})
    for path, protocol in (("/mcp", NEW), ("/mcp", OLD), ("/sse", None)):
        async with Client(hub.origin + path, auth=person(), protocol=protocol) as client:
            assert await client.list_tools()
        assert provider.grants.pop() == (hub.origin + path, "all")
        assert not provider.grants


async def test_listed_scopes_are_a_limit_where_no_person_is_asked(server, issuer):
    async with Client(server.url, auth=robot(issuer, scopes=["read"])) as client:
        with pytest.raises(ConnectionFailed, match=r"more scopes \(write\)"):
            await client.call_tool("write")
    assert len(issuer.asked("/token")) == 1


@pytest.mark.parametrize("is_pinned", [False, True])
async def test_a_secret_does_not_follow_the_server_to_another_issuer(
    server, issuer, cleanup, is_pinned
):
    auth = robot(issuer, issuer=issuer.origin if is_pinned else None)
    await visit(server, auth)
    server.trust(other := cleanup.enter_context(Issuer()))
    with pytest.raises(ConnectionFailed, match=re.escape(other.origin)):
        await visit(server, auth)
    assert not other.asked("/token")


async def test_credentials_follow_no_redirect_and_headers_stay_with_the_server(
    server, issuer, cleanup
):
    elsewhere = cleanup.enter_context(Site())
    away = (307, "", {"location": f"{elsewhere.origin}/in"})
    async with Client(server.url, headers={"X-Key": "ours"}, auth=robot(issuer)) as client:
        server.pages["/mcp"], serving = away, server.pages["/mcp"]
        with pytest.raises(ConnectionFailed, match="another origin"):
            await whoami(client)
        server.pages["/mcp"], issuer.pages["/token"] = serving, away
        issuer.access.clear()
        with pytest.raises(ConnectionFailed, match="HTTP 307"):
            await whoami(client)
    assert not elsewhere.requests
    assert not any("x-key" in request.headers for request in issuer.requests)


async def test_secrets_stay_out_of_errors(server, issuer):
    async with Client(server.url, auth=person()) as client:
        with pytest.raises(ConnectionFailed, match=r"Bad \*\*\*$"):
            await client.call_tool("leak")
    issuer.metadata["token_endpoint_auth_methods_supported"] = ["client_secret_post"]
    auth = robot(issuer, client_secret="hunter2+")
    with pytest.raises(ConnectionFailed, match="invalid_client") as failure:
        await visit(server, auth)
    assert "hunter2" not in f"{failure.value} {auth!r}"


async def test_a_group_signs_in_by_each_entry(server, issuer, tmp_path, monkeypatch):
    issuer.clients["robot"] = SECRET
    monkeypatch.setenv("ROBOT", SECRET)
    keys = {"clientId": "robot", "clientSecret": "${ROBOT}", "grant": "client_credentials"}
    servers = {"a": {"url": server.url}, "b": {"url": server.url, "oauth": keys}}
    async with ClientGroup(write_config(tmp_path, servers), auth=person()) as group:
        assert [await whoami(client) for client in group.values()] == ["ana", "robot"]
    with pytest.raises(TypeError, match="its own server"):
        ClientGroup(write_config(tmp_path, servers), auth=robot(issuer))


@pytest.mark.parametrize(
    "options",
    [
        {"client_secret": "a"},
        {"client_id": "a", "grant": "client_credentials"},
        {"grant": "password"},
        {"redirect_uri": "http://app.example/back"},
        {"client_metadata_url": "https://app.example"},
        {"issuer": "example.com"},
    ],
)
def test_settings_that_cannot_work_are_refused_at_once(options):
    with pytest.raises(ValueError, match=r"must|need"):
        OAuth(**options)


async def test_the_manuals_samples_run(server, issuer, tmp_path, monkeypatch):
    issuer.clients["reporter"] = SECRET
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLIENT_SECRET", SECRET)
    monkeypatch.setenv("BROWSER", "the one below")
    monkeypatch.setattr("webbrowser.open", browse)
    page = (ROOT / "docs" / "oauth.md").read_text("utf-8")
    page = page.replace("https://notes.example.com/mcp", server.url)
    page = page.replace("https://id.example.com", issuer.origin)
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    await eval(compile(code, "oauth.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {})
    assert [grant["person"] for grant in issuer.access.values()] == ["ana", "reporter"]


def test_none_of_this_is_loaded_until_it_is_used():
    code = "import sys; from mcpyard import Client, ClientGroup, Server; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert not re.findall(r"mcpyard\.auth\.oauth|aiohttp|cryptography|joserfc", loaded)


async def test_a_server_that_has_only_sse_and_turns_posts_away_first_gets_a_login(issuer, server):
    class Reached(Exception):
        pass

    def on_login(link):
        raise Reached

    challenge = {"www-authenticate": f'Bearer resource_metadata="{server.metadata_url}"'}
    server.pages["/mcp"] = lambda r: (405, {}) if r.method == "POST" else (401, {}, challenge)

    with pytest.raises(Reached):
        await Client(server.url, auth=OAuth(on_login=on_login)).__aenter__()


async def test_what_was_kept_under_one_login_is_not_shown_under_the_next(issuer, server):
    serve = server.pages["/mcp"]

    def lasting(request):
        status, reply, *headers = serve(request)
        if "result" in reply:
            reply["result"] |= {"ttlMs": 3_600_000, "cacheScope": "private"}
        return status, reply, *headers

    server.pages["/mcp"] = lasting
    async with Client(server.url, auth=person()) as client:
        assert (await client.list_tools())[-1].name == "only_ana"
        issuer.person = "bo"
        await client.call_tool("write")
        assert (await client.list_tools())[-1].name == "only_bo"
