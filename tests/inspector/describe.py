"""Prints the OpenAPI description that a hub serves, for the page's types."""

import sys
import tempfile
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from tests.support.programs import AUTH, Hub

with tempfile.TemporaryDirectory() as home, Hub(Path(home), {}, env={"MCPYARD_HOME": home}) as hub:
    request = Request(f"{hub.origin}/api/openapi.json", headers=AUTH)
    with build_opener(ProxyHandler({})).open(request) as response:
        sys.stdout.buffer.write(response.read())
