"""Milliseconds for a page of 100 over HTTP, with 50,000 entries: python -m benchmarks.registry"""

import os
import statistics
import tempfile
import time
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from mcpyard.registry.validation import checked_document
from mcpyard.store.database import Database
from mcpyard.store.tables import registry_versions
from tests.support.programs import AUTH, Hub


def row(n):
    name = f"com.example{n % 500}/server-{n}"
    package = {"registryType": "npm", "identifier": f"server-{n}", "transport": {"type": "stdio"}}
    about = f"Reads and writes the records of service number {n}, and searches them."
    server = {"name": name, "version": "1.0.0", "description": about, "packages": [package]}
    values = (name, "1.0.0", "active", None, True, n, n, n, None, False, f"{name} {about}".lower())
    values += (checked_document(server).document,)
    return dict(zip(registry_versions.c.keys(), values, strict=True))


with tempfile.TemporaryDirectory() as folder:
    os.environ["MCPYARD_HOME"] = folder
    rows = [row(n) for n in range(50_000)]
    Database.once(Path(folder, "mcpyard.db"), lambda c: c.execute(registry_versions.insert(), rows))
    opener = build_opener(ProxyHandler({}))
    with Hub(Path(folder), {}) as hub:
        for query in ("", "search=example7", "search=absent", "updated_since=2020-01-01T00:00:00Z"):
            request, times = Request(f"{hub.origin}/v0.1/servers?limit=100&{query}", None, AUTH), []
            for _ in range(31):
                began = time.perf_counter()
                opener.open(request).read()
                times.append(1000 * (time.perf_counter() - began))
            print(
                f"{query:36} median {statistics.median(times[1:]):.1f}, most {max(times[1:]):.1f}"
            )
