"""A rule judges the value that the server will use for an argument that the call leaves out."""

import pickle

import pytest

from mcpyard.config.sections import Condition, Rule
from mcpyard.hub.policy import MatchedRules
from tests.support.programs import scripted
from tests.support.wire import Http, stateless, text_of

LIVE, TEST = ({"type": "string", "default": stage} for stage in ("live", "test"))


def having(**properties):
    return {"type": "object", "properties": properties}


SCHEMAS = {
    "live": having(stage=LIVE),
    "test": having(stage=TEST),
    "silent": having(stage={"type": "string"}),
    "nullable": having(stage={"type": ["string", "null"], "default": None}),
    "unrelated": having(other=LIVE),
    "bare": {"type": "object"},
    "referred": having(stage={"$ref": "#s"}) | {"$defs": {"s": LIVE | {"$anchor": "s"}}},
    "composed": {"allOf": [having(stage=TEST), having(stage={"minLength": 1})]},
    "either": {"anyOf": [having(stage=TEST), having(stage=LIVE)]},
    "partly": {"anyOf": [having(stage=TEST), having(stage={})]},
    "several": having(stage={"type": "array", "default": ["test", "live"]}),
    "some": having(stage={"type": "array"}),
    "nested": having(to=having(stage=LIVE)),
    "nested_test": having(to={"anyOf": [having(stage=TEST), {"type": "null"}]}),
    "parent": having(to=having(stage=TEST) | {"default": {"stage": "live"}}),
    "empty_parent": having(to=having(stage=LIVE) | {"default": {}}),
    "items": having(to={"type": "array", "items": having(stage=LIVE)}),
    "dotted": having(**{"to.stage": LIVE}),
    "map": {"type": "object", "additionalProperties": having(stage=LIVE)},
    "looping": having(to={"$ref": "#"}, stage=TEST),
    "only_test": having(stage=TEST),
    "only_live": having(stage=LIVE),
    "only_silent": having(stage={}),
    "exempt": having(stage={}),
    "asked": having(size={"default": 2.5}),
}
POLICY = [
    {"match": "s__only_*", "action": "allow", "when": {"stage": {"oneOf": ["test"]}}},
    {"match": "s__only_*", "action": "deny"},
    {"match": "s__exempt", "action": "allow", "when": {"stage": {"oneOf": [None]}}},
    {"match": "*", "action": "deny", "when": {"stage": {"oneOf": ["live"]}}, "reason": "Frozen."},
    {"match": "*", "action": "deny", "when": {"to.stage": {"oneOf": ["live"]}}},
    {"match": "*", "action": "ask", "when": {"size": {"atLeast": 2}}},
]


@pytest.fixture(scope="module")
def http(shared_hub):
    server = scripted(
        {"validate": False},
        tools=[{"name": name, "inputSchema": schema} for name, schema in SCHEMAS.items()],
        initialize={"capabilities": {"tools": {}, "prompts": {}}},
        results={"prompts/list": {"prompts": [{"name": "p", "arguments": [{"name": "stage"}]}]}},
    )
    with Http(shared_hub({"s": server}, policy=POLICY).url) as http:
        yield http


def call(http, name, arguments, method="tools/call", **options):
    return http.ask(stateless(method, {"name": f"s__{name}", "arguments": arguments}, **options))


@pytest.mark.parametrize(
    ("name", "arguments", "is_allowed"),
    [
        ("live", {}, False),
        ("live", None, False),
        ("live", {"stage": None}, False),
        ("live", {"stage": ""}, False),
        ("live", {"stage": "test"}, True),
        ("test", {}, True),
        ("test", {"stage": None}, True),
        ("silent", {}, False),
        ("silent", {"stage": None}, False),
        ("nullable", {}, False),
        ("unrelated", {}, True),
        ("bare", {}, True),
        ("referred", {}, False),
        ("composed", {}, True),
        ("either", {}, False),
        ("partly", {}, False),
        ("several", {}, False),
        ("several", {"stage": []}, False),
        ("several", {"stage": ["test"]}, True),
        ("some", {"stage": []}, True),
        ("nested", {}, False),
        ("nested", {"to": {}}, False),
        ("nested", {"to": {"stage": "test"}}, True),
        ("nested_test", {}, True),
        ("parent", {}, False),
        ("parent", {"to": {}}, True),
        ("empty_parent", {}, False),
        ("items", {}, False),
        ("items", {"to": []}, True),
        ("items", {"to": [{"stage": "test"}]}, True),
        ("items", {"to": [{"stage": "test"}, {}]}, False),
        ("dotted", {}, False),
        ("dotted", {"to.stage": "test"}, True),
        ("map", {}, True),
        ("map", {"to": {}}, False),
        ("looping", {}, True),
        ("only_test", {}, True),
        ("only_test", {"stage": None}, False),
        ("only_live", {}, False),
        ("only_silent", {}, False),
        ("exempt", {}, True),
    ],
)
def test_an_omitted_argument_is_judged_by_its_default(http, name, arguments, is_allowed):
    text = text_of(call(http, name, arguments))
    assert (f'"name": "{name}"' if is_allowed else "Call again with an explicit value") in text


def test_a_refusal_names_the_argument_only_if_it_was_omitted(http):
    denied = "s__live is denied with these arguments by rule 4 of the hub's policy. Frozen."
    assert text_of(call(http, "live", {"stage": "live"})) == denied
    assert text_of(call(http, "live", {})).startswith(
        f"{denied} The call gives no value for `stage`"
    )
    assert "no value for `stage`" in call(http, "p", {}, "prompts/get")["error"]["message"]


def test_an_approver_is_told_of_the_omission(http):
    result = call(http, "asked", {}, capabilities={"elicitation": {}})["result"]
    assert "no value for `size`" in str(result["inputRequests"])


def test_a_ruling_decides_the_same_in_another_process():
    rule = Rule("*", "deny", when={"to.stage": Condition(one_of=["live"])})
    ruling = pickle.loads(pickle.dumps(MatchedRules([(1, rule)], SCHEMAS["parent"])))
    assert ruling.decide({})[0] == 1
    assert ruling.decide({"to": {}}) is None
