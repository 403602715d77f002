"""URI templates and ranges, against simple models of them."""

import io
import re
from itertools import pairwise
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcpyard.wire.ranges import Range, RangeCutter
from mcpyard.wire.uritemplate import MAX_URI_LENGTH, UriTemplate

VALUES = st.text(min_size=1, max_size=8)
PIECES = st.text("ab/.", max_size=3)


@pytest.mark.parametrize(
    ("template", "uri", "expected"),
    [
        ("a://{x}", "a://", None),
        ("a://{x}", "a://b/c", None),
        ("a://{x}", "a://b?c", None),
        ("a://{x}/y", "a://b%2Fc/y", {"x": "b/c"}),
        ("a://{+folder}/{file}", "a://b/c/d", {"folder": "b/c", "file": "d"}),
        ("a://{x*}/raw", "a://b/raw/raw", {"x": "b/raw"}),
        ("a://b{/x,y}{.z}", "a://b/1/2.3", {"x": "1", "y": "2", "z": "3"}),
        ("a://b{;x}{#y}", "a://b;x=1#2/3", {"x": "1", "y": "2/3"}),
        ("a://b{?x,y}", "a://b?z=1&y=1+2", {"y": "1+2"}),
        ("a://b?v=1{&x}", "a://b?v=1&x=2", {"x": "2"}),
    ],
)
def test_matching(template, uri, expected):
    assert UriTemplate(template).match(uri) == expected


@given(VALUES, VALUES, VALUES, st.text(max_size=8))
def test_matching_undoes_expansion(a, b, c, d):
    encoded = [quote(value, safe="") for value in (a, b, c, d)]
    uri = "x://{}/in/{}/{}?d={}".format(*encoded)
    assert UriTemplate("x://{a}/in/{+b}{/c}{?d}").match(uri) == {"a": a, "b": b, "c": c, "d": d}


@given(st.lists(st.tuples(st.booleans(), PIECES, PIECES), min_size=1, max_size=4))
def test_matching_agrees_with_a_regular_expression(slots):
    template = pattern = uri = "x:"
    for number, (spans, value, literal) in enumerate(slots):
        template += f"{{{'+' * spans}v{number}}}{literal}"
        pattern += f"(?P<v{number}>{'.' if spans else '[^/]'}+?){re.escape(literal)}"
        uri += value + literal
    expected = re.fullmatch(pattern, uri)
    assert UriTemplate(template).match(uri) == (expected and expected.groupdict())


@given(st.text("{}+?&/,*:a", max_size=10), st.text(max_size=10))
def test_any_text_is_a_template_or_a_value_error(text, uri):
    try:
        template = UriTemplate(text)
    except ValueError:
        return
    assert (template.match(uri) or {}).keys() <= set(template.names)


def test_a_template_that_would_make_a_regular_expression_backtrack():
    template = UriTemplate("x:{a}!" + "".join(f"{{+v{n}}}a" for n in range(20)))
    assert template.match("x:" + "a" * 2000) is None
    assert template.match("x:a!" + "a" * 2000)
    assert template.match("x:a!" + "a" * MAX_URI_LENGTH) is None


@given(
    st.text("ab\r\n", max_size=30).map(str.encode),
    st.lists(st.integers(0, 30)),
    st.sampled_from(["lines", "bytes"]),
    st.integers(0, 12),
    st.none() | st.integers(0, 12),
)
def test_a_range_is_a_slice_however_the_data_is_chunked(data, cuts, unit, start, stop):
    cutter, kept = RangeCutter(Range(unit, start, stop)), b""
    for left, right in pairwise([0, *sorted(cuts), 30]):
        if not cutter.done:
            kept += cutter.cut(data[left:right])
    units = list(io.BytesIO(data)) if unit == "lines" else [bytes([byte]) for byte in data]
    assert kept == b"".join(units[start:stop])
