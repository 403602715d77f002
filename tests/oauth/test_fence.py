"""URLs that a server supplies. Nothing is ever aimed at an address that these tests do not own."""

import json
import os
import subprocess
import sys

import pytest

from mcpyard.transport.http.ssrf import AddressRefused, SsrfGuard, zone_of
from mcpyard.wire.errors import ConnectionFailed
from tests.conformance.test_official_suite import loopback_only  # noqa: F401
from tests.oauth.parties import Site
from tests.support.programs import PATIENCE, ROOT, scripted

PUBLIC = "1.2.3.4"  # Given to loopback, in a network that has no other interface.
ZONES = {
    "public": f"{PUBLIC} 2606:4700::1 ::ffff:{PUBLIC} 64:ff9b::{PUBLIC}",
    "private": "127.0.0.1 0.0.0.0 10.0.0.1 172.16.0.1 192.168.0.1 100.64.0.1 224.0.0.1 ::1 :: "
    "fd00::1 fec0::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1::",
    "link-local": "169.254.169.254 ::ffff:169.254.169.254 fe80::1%1 fd00:ec2::254 100.100.100.200",
}


@pytest.fixture
def site(cleanup):
    return cleanup.enter_context(Site())


@pytest.mark.parametrize("zone", ZONES)
def test_addresses_are_sorted_into_zones(zone):
    assert [host for host in ZONES[zone].split() if zone_of(host) != zone] == []


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]"])
async def test_a_public_server_cannot_point_inwards(site, host):
    with pytest.raises(AddressRefused, match="private network"):
        await SsrfGuard("http://server.example", "public").get(f"http://{host}:{site.port}/")
    assert not site.requests


async def test_a_server_counts_as_private_only_once_it_is_found_to_be(site, cleanup):
    fence, other = SsrfGuard(site.origin), cleanup.enter_context(Site())
    with pytest.raises(AddressRefused):
        await fence.get(other.origin)
    site.pages["/"] = (302, "", {"location": other.origin})
    await fence.get(site.origin)
    assert len(other.requests) == 1


async def test_a_proxy_is_not_asked_for_a_private_address(site, cleanup, monkeypatch):
    proxy = cleanup.enter_context(Site())
    monkeypatch.setenv("http_proxy", proxy.origin)
    monkeypatch.setenv("no_proxy", "")
    fence = SsrfGuard("http://server.example")
    await fence.get("http://server.example/own")
    with pytest.raises(AddressRefused):
        await fence.get(f"http://[::ffff:127.0.0.1]:{site.port}/")
    assert [request.path for request in proxy.requests] == ["/own"]


@pytest.mark.parametrize(
    "url", ["http://id.example/", "ftp://id.example", "https://a:b@id.example", "/a", "https://["]
)
def test_only_plain_https_addresses_are_taken(url):
    with pytest.raises(AddressRefused):
        SsrfGuard("https://server.example").checked(url)


async def test_an_answer_is_bounded(site):
    site.pages = {"/large": (200, "a" * (2**20 + 1)), "/round": (302, "", {"location": "/round"})}
    for path, words in {"/large": "more than", "/round": "circle"}.items():
        with pytest.raises(ConnectionFailed, match=words):
            await SsrfGuard(site.origin).get(site.origin + path)


async def test_the_hub_fetches_no_schema_that_a_tool_refers_to(site, start_hub):
    site.pages["/schema"] = (200, {"type": "integer"})
    schema = {"type": "object", "properties": {"a": {"$ref": f"{site.origin}/schema"}}}
    hub = start_hub({"s": scripted(tools=[{"name": "remote", "inputSchema": schema}])})
    async with hub.client() as client:
        assert not (await client.call_tool("s__remote", {"a": "text"})).is_error
    assert not site.requests


def test_no_route_leads_from_a_public_server_to_loopback(loopback_only):  # noqa: F811
    script = f'ip address add {PUBLIC}/32 dev lo && exec "$0" -m tests.oauth.outside {PUBLIC}'
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    command = [*loopback_only, "sh", "-c", script, sys.executable]
    report = json.loads(subprocess.check_output(command, cwd=ROOT, env=env, timeout=PATIENCE))

    outcomes = report["outcomes"]
    assert outcomes.pop("nothing") == outcomes.pop("chosen issuer") == "ana"
    assert "another origin" in outcomes.pop("redirect")
    assert "another origin" in outcomes.pop("event")
    assert "If you trust that issuer" in outcomes["issuer"]
    assert "cannot be reached" in outcomes.pop("number")
    assert {way: said for way, said in outcomes.items() if "private network" not in said} == {}
    assert report["reached"] == 0
