"""An edit restarts a server only if it changes what the server is launched with."""

import json
import os

from tests.support.programs import scripted


async def test_files_that_a_server_names_may_change_without_restarting_it(start_hub, tmp_path):
    script = tmp_path / "plugin.py"
    script.touch()
    server = scripted()
    server["args"] += ["data.db", str(script)]
    hub = start_hub({"s": server})
    async with hub.client() as client:
        pid = (await client.call_tool("s__pid")).text
        (tmp_path / "data.db").touch()
        os.utime(script, (1, 1))
        servers = {"s": server | {"cwd": "."}, "other": scripted()}
        hub.config.write_text(json.dumps({"mcpServers": servers}))
        hub.wait_for("was reloaded")
        assert (await client.call_tool("s__pid")).text == pid

        hub.config.write_text(json.dumps({"mcpServers": {"s": server | {"env": {"A": "b"}}}}))
        hub.wait_for("was reloaded", 2)
        assert (await client.call_tool("s__pid")).text != pid
