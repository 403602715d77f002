import json

from tests.support.programs import mcpyard
from tests.support.registry import Api


def newest(hub, query=""):
    return Api(hub).ok("GET", f"/api/audit?{query}")["records"]


def exported(*words, **options):
    done = mcpyard("audit", "--json", *words, **options)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def gist(records, *keys):
    return [tuple(record[key] for key in keys) for record in records]
