"""A library server that asks for tokens."""

import asyncio
import time
from types import SimpleNamespace

import pytest
from joserfc.jwk import OKPKey, RSAKey

from mcpyard import Client, ConnectionFailed, Context, Server
from mcpyard.auth.jwt import FRESH_SECONDS, GAP_SECONDS, USABLE_SECONDS
from mcpyard.server.users import Issuer, User
from tests.access.conftest import LISTEN, WELL_KNOWN, challenge_of, hosting
from tests.access.issuer import OPENID, Provider, new_key
from tests.support.programs import NEW, OLD
from tests.support.tokens import bearer
from tests.support.wire import stateless, text_of, tool

URL = "https://shop.example.com/tools/mcp"


def mounted(auth):
    server = Server("shop", auth=auth)

    @server.tool
    def who(ctx: Context) -> str:
        return " ".join([ctx.caller.principal, *sorted(ctx.caller.scopes)])

    return hosting(server)


def who(http, token):
    """What the tool says, or the status of the refusal."""
    response = http.post(stateless("tools/call", tool("who")), token and bearer(token))
    return text_of(response.json()) if response.status == 200 else response.status


@pytest.fixture
def provider():
    with Provider(OPENID) as provider:
        yield provider


@pytest.fixture
def skip_time(monkeypatch):
    skipped = []
    clock = SimpleNamespace(time=time.time, monotonic=lambda: time.monotonic() + sum(skipped))
    monkeypatch.setattr("mcpyard.auth.jwt.time", clock)
    return skipped.append


async def test_fixed_tokens_on_every_transport():
    with mounted({"one": "ana", "two": User("bob", ["read"])}) as http:
        assert [who(http, t) for t in ("one", "two", "on", None)] == ["ana", "bob read", 401, 401]
        for path, protocol in [("mcp", OLD), ("mcp", NEW), ("sse", OLD)]:
            url = f"http://{http.url.netloc}/tools/{path}"
            async with Client(url, headers=bearer("two"), protocol=protocol) as client:
                assert (await client.call_tool("who")).text == "bob read"
            with pytest.raises(ConnectionFailed, match="401"):
                async with Client(url, headers=bearer("three"), protocol=protocol) as client:
                    await client.list_tools()


@pytest.mark.parametrize("is_async", [False, True])
def test_a_function_decides_and_its_failure_refuses(is_async, caplog):
    def check(token):
        return {"good": User("ana", {"read"}), "bad": None, "odd": True}[token]

    async def check_later(token):
        await asyncio.sleep(0)
        return check(token)

    with mounted(check_later if is_async else check) as http:
        seen = [who(http, token) for token in ("good", "bad", "odd", "hunter2")]
    assert seen == ["ana read", 401, 503, 503]
    assert ("KeyError" in caplog.text, "hunter2" in caplog.text) == (True, False)


def test_a_mounted_server_names_its_issuer_and_demands_its_scopes(provider):
    with mounted(Issuer(provider.url, resource=URL, scopes=["shop"])) as http:
        http.headers["Host"] = "shop.example.com"
        hints = challenge_of(http.post(LISTEN))
        below = f"/tools{WELL_KNOWN}/mcp"
        assert hints["resource_metadata"] == f"https://shop.example.com{below}"
        for path in (below, f"{WELL_KNOWN}/tools/mcp"):
            metadata = http.send("GET", path=path).json()
            assert (metadata["resource"], metadata["authorization_servers"]) == (
                URL,
                [provider.url],
            )
        assert http.send("POST", LISTEN, path=f"{WELL_KNOWN}/mcp").status == 405

        assert who(http, provider.token(URL, scope="shop write")) == "oauth:ana shop write"
        assert who(http, provider.token("https://shop.example.com/mcp", scope="shop")) == 401
        lacking = http.post(LISTEN, bearer(provider.token(URL, scope="write")))
        assert (lacking.status, challenge_of(lacking)["scope"]) == (403, "shop")


def test_an_issuer_of_opaque_tokens_is_still_announced(provider):
    issuer = Issuer(
        provider.url,
        resource=URL,
        scopes=["shop"],
        check={"a": User("ana", ["shop"]), "b": "bob"}.get,
    )
    with mounted(issuer) as http:
        assert [who(http, token) for token in "abc"] == ["ana shop", 403, 401]
        assert "resource_metadata" in challenge_of(http.post(LISTEN))
    assert not provider.requests


@pytest.mark.filterwarnings("ignore::joserfc.errors.SecurityWarning")
def test_each_kind_of_key_works_but_a_weak_one(provider):
    strong, weak = (RSAKey.generate_key(bits, auto_kid=True) for bits in (2048, 1024))
    edwards = OKPKey.generate_key("Ed25519", auto_kid=True)
    provider.keys += [strong, weak, edwards]
    signers = [(strong, "RS256"), (strong, "PS512"), (edwards, "EdDSA"), (weak, "RS256")]
    with mounted(Issuer(provider.url, resource=URL)) as http:
        seen = [who(http, provider.token(URL, key=key, alg=alg)) for key, alg in signers]
    assert seen == ["oauth:ana"] * 3 + [401]


def test_keys_rotate_and_unknown_ones_cannot_flood_the_issuer(provider, skip_time):
    with mounted(Issuer(provider.url, resource=URL)) as http:
        first = provider.token(URL)
        listen = http.post(LISTEN, bearer(first))
        provider.keys.append(new_key())
        assert who(http, provider.token(URL)) == who(http, first) == "oauth:ana"

        skip_time(GAP_SECONDS)
        strangers = [provider.token(URL, key=new_key()) for _ in range(20)]
        assert {who(http, token) for token in strangers} == {401}
        assert provider.requests["/keys"] == 3

        del provider.keys[0]
        skip_time(FRESH_SECONDS)
        assert who(http, provider.token(URL)) == "oauth:ana"
        listen.messages()
        assert who(http, first) == 401


def test_known_keys_outlast_a_short_outage_but_not_a_long_one(provider, skip_time, caplog):
    with mounted(Issuer(provider.url, resource=URL)) as http:
        token = provider.token(URL)
        assert who(http, token) == "oauth:ana"
        provider.is_down = True
        skip_time(FRESH_SECONDS)
        assert who(http, token) == "oauth:ana"
        skip_time(USABLE_SECONDS)
        assert {who(http, token) for _ in range(10)} == {503}
        assert provider.requests[OPENID] <= 3
        provider.is_down = False
        skip_time(GAP_SECONDS)
        assert who(http, token) == "oauth:ana"
    assert caplog.text.count("cannot be fetched") == 1


def test_metadata_of_another_issuer_is_not_believed(provider, caplog):
    with mounted(Issuer(f"{provider.url}/", resource=URL)) as http:
        assert who(http, provider.token(URL, iss=f"{provider.url}/")) == 503
    assert f"names the issuer '{provider.url}'" in caplog.text


def test_a_guard_that_could_not_hold_is_an_error_at_once():
    for mistake, fault in [
        (lambda: Server("s", auth="secret"), "auth is an Issuer"),
        (lambda: Server("s", auth={"": "ana"}), "variable unset"),
        (lambda: Server("s", auth={None: "ana"}), "variable unset"),
        (lambda: User("ana", "read"), "list of scopes"),
        (lambda: Issuer("http://login.example.com"), "https://"),
        (lambda: Server("s", auth=Issuer("https://login.example.com")).asgi(), "resource="),
        (lambda: Server("open").mount(Server("shut", auth={"t": "ana"})), "bypass the auth"),
    ]:
        with pytest.raises((TypeError, ValueError), match=fault):
            mistake()
