"""Prints the OpenAPI description that a hub serves, for the page's types."""

import json
import tempfile

from tests.inspector.browsing import hub_in
from tests.support.registry import Api

with tempfile.TemporaryDirectory() as home, hub_in(home, {}) as hub:
    print(json.dumps(Api(hub).ok("GET", "/api/openapi.json")))
