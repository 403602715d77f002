"""A repair never changes what the caller meant, and large arguments are checked like any other."""

import json

import pytest

from tests.support.programs import Hub, scripted

TEXT = {"type": "string"}
FIELDS = {
    "count": {"type": "integer"},
    "plain": TEXT | {"default": ""},
    "nullable": TEXT | {"nullable": True},
    "choice": TEXT | {"enum": ["a"], "nullable": True},
    "referred": {"allOf": [{"$ref": "#/$defs/text"}], "nullable": True},
    "described": TEXT | {"description": "Pass null to clear it."},
    "limit": {"type": "integer", "default": 10},
    "labels": {"type": "object", "additionalProperties": TEXT},
    "pair": {"type": "array", "prefixItems": [TEXT], "items": {"type": "integer"}},
    "either": {"anyOf": [{"properties": {"id": {"type": "integer"}}}, {"type": "object"}]},
    "amount": {"type": "number"},
    "data": {"$ref": "#/$defs/any"},
    "numbers": {"$ref": "#/$defs/forking"},
}
ANY = {"$ref": "#/$defs/any"}
FORKING = {"type": "array", "items": {"$ref": "#/$defs/forking"}}
DEFINITIONS = {
    "text": TEXT,
    "any": {
        "anyOf": [
            *({"type": kind} for kind in ("string", "number", "boolean", "null")),
            {"type": "array", "items": ANY},
            {"type": "object", "additionalProperties": ANY},
        ]
    },
    "forking": {"anyOf": [{"type": "integer"}, FORKING, FORKING | {"minItems": 1}]},
}
SCHEMA = {"type": "object", "properties": FIELDS, "$defs": DEFINITIONS}
POLICY = [{"match": "s__t", "action": "deny", "when": {"plain": {"oneOf": ["forbidden"]}}}]


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arguments")
    servers = {"s": scripted(tools=[{"name": "t", "inputSchema": SCHEMA}])}
    with Hub(folder, servers, top_level={"policy": POLICY}, env={"MCPYARD_HOME": str(folder)}) as h:
        yield h


async def arrived(hub, arguments):
    async with hub.client() as client:
        result = await client.call_tool("s__t", arguments)
    return result.text if result.is_error else json.loads(result.text)["arguments"]


@pytest.mark.parametrize(
    "sent",
    [
        {"nullable": None},
        {"choice": None},
        {"referred": None},
        {"described": None},
        {"pair": ["1", 2]},
        {"either": {"id": "7"}},
    ],
)
async def test_what_fits_is_unchanged_even_beside_a_repair(hub, sent):
    assert await arrived(hub, sent) == sent
    assert await arrived(hub, sent | {"count": "3"}) == sent | {"count": 3}


@pytest.mark.parametrize(
    ("sent", "fault"),
    [
        ({"limit": None}, "`limit`: expected integer, got null"),
        ({"labels": {"old": None}}, "`labels.old`: expected string, got null"),
        ({"count": "12345678901234567890"}, "`count`: expected integer"),
        ({"amount": "0.1000000000000000000001"}, "`amount`: expected number"),
    ],
)
async def test_what_could_mean_two_things_is_refused(hub, sent, fault):
    assert fault in await arrived(hub, sent)


@pytest.mark.parametrize("field", ["data", "numbers"])
async def test_a_long_flat_list_is_not_deep(hub, field):
    sent = {field: [1] * 270_000}
    assert await arrived(hub, sent) == sent


@pytest.mark.slow
async def test_many_values_are_repaired_checked_and_judged(hub):
    rows = {"data": [{"id": number, "tags": ["a"]} for number in range(20_000)]}
    assert await arrived(hub, rows | {"count": "3"}) == rows | {"count": 3}
    assert "`count`: expected integer" in await arrived(hub, rows | {"count": "many"})
    assert "denied with these arguments" in await arrived(hub, rows | {"plain": "forbidden"})
