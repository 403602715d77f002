"""Publish, find, sync, enable, call and delete, against a running hub."""

import json

import aiohttp

from tests.support.programs import AUTH, ROOT, TOKEN, mcpyard


async def test_an_entry_joins_the_hub_and_leaves_it(start_hub, start_server, tmp_path, monkeypatch):
    remote = {"type": "streamable-http", "url": start_server(ROOT / "examples/calculator.py").url}
    server = {"name": "a.b/calc", "description": "Sums", "version": "1.0.0", "remotes": [remote]}
    hub = start_hub({}, "--no-auth")
    async with aiohttp.ClientSession(hub.origin) as http:

        async def ask(method, path, body=None, status=200, headers=AUTH):
            async with http.request(method, path, json=body, headers=headers) as response:
                assert response.status == status, await response.text()
                return await response.json()

        await ask("GET", "/v0.1/servers", status=401, headers={})
        assert "/v0.1/publish" in (await ask("GET", "/api/openapi.json"))["paths"]
        refusal = await ask("POST", "/v0.1/publish", server | {"version": "^1"}, 400)
        assert refusal["field"] == "version"
        await ask("POST", "/v0.1/publish", server)
        await ask("POST", "/v0.1/publish", server, 409)
        assert (await ask("GET", "/v0.1/servers?search=CALC"))["servers"][0]["server"] == server
        choice = {"name": "a.b/calc"}
        plan = await ask("POST", "/api/registry/plan", choice)
        await ask("POST", "/api/registry/enabled", choice | {"confirm": plan["digest"]})
        await ask("PUT", "/api/bundles/sums", {"include": ["*__add"]})
        await ask("POST", "/api/bundles/sums/publish", {"name": "a.b/sums", "version": "1.0.0"})
        await ask("DELETE", "/api/bundles/sums")
        await ask("DELETE", "/api/registry/enabled/calc")
        done = mcpyard("bundle", "enable", "a.b/sums", "--yes")
        assert (done.returncode, remote["url"] in done.stderr) == (0, True), done.stderr
        async with hub.client("/mcp/sums") as client:
            assert "3" in (await client.call_tool("calc__add", {"a": 1, "b": 2})).text
        await ask("DELETE", "/v0.1/servers/a.b%2Fcalc/versions/1.0.0")
        assert (await ask("GET", "/api/servers"))["servers"] == []
    monkeypatch.setenv("MCPYARD_HOME", str(tmp_path / "second"))
    monkeypatch.setenv("MCPYARD_SYNC_TOKEN", TOKEN)
    runs = [mcpyard("registry", "sync", hub.origin, "--json") for _ in range(2)]
    assert [json.loads(run.stdout)["read"] for run in runs] == [2, 0]
