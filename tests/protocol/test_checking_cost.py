"""A schema that reaches one value by two ways doubles the validator's work at each level."""

import pytest

from mcpyard.core.validation import SchemaCheck

DRAFT_7 = "http://json-schema.org/draft-07/schema#"


def once(reference, keyword="$ref"):
    return {"type": "object", "properties": {"a": {keyword: reference}}}


def twice(*reference):
    return {"anyOf": [once(*reference), once(*reference) | {"minProperties": 1}]}


def nested(depth, value):
    for _ in range(depth):
        value = {"a": value}
    return value


def spellings(shape):
    return {
        "pointer": {"$ref": "#/$defs/a", "$defs": {"a": shape("#/$defs/a")}},
        "anchor": {"$ref": "#a", "$defs": {"a": {"$anchor": "a", **shape("#a")}}},
        "old anchor": {
            "$schema": DRAFT_7,
            "allOf": [{"$ref": "#a"}],
            "definitions": {"a": {"$id": "#a", **shape("#a")}},
        },
        "id": {"$ref": "urn:a:a", "$defs": {"a": {"$id": "urn:a:a", **shape("#")}}},
        "relative id": {
            "$id": "https://example.com/root",
            "$ref": "a",
            "$defs": {"a": {"$id": "a", **shape("https://example.com/a")}},
        },
        "dynamic": {
            "$ref": "#a",
            "$defs": {"a": {"$dynamicAnchor": "a", **shape("#a", "$dynamicRef")}},
        },
    }


DOUBLING = spellings(twice) | {
    "pattern": once("#") | {"patternProperties": {"a": {"$ref": "#"}}},
    "dependency": once("#") | {"$schema": DRAFT_7, "dependencies": {"a": once("#")}},
}


@pytest.mark.parametrize("name", DOUBLING)
def test_doubling_is_noticed_however_it_is_spelled(name):
    (problem,) = SchemaCheck(DOUBLING[name]).problems(nested(14, 1))
    assert "too deeply" in problem


@pytest.mark.parametrize("name", spellings(once))
def test_plain_recursion_is_checked_to_any_depth(name):
    check = SchemaCheck(spellings(once)[name])
    assert check.problems(nested(60, {})) == []
    assert "got 1" in check.problems(nested(60, 1))[0]
