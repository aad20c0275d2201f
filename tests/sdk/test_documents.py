"""Strict JSON, and the hash that agents and the harness must agree on."""

import hashlib

import orjson
import pytest
import rfc8785
from hypothesis import given, settings
from hypothesis import strategies as st

from dd_sdk import content_hash
from dd_sdk.documents import DocumentError, check_contract, parse

documents = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**53) + 1, 2**53 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=12,
)


@given(documents)
@settings(max_examples=300)
def test_the_hash_is_that_of_the_rfc_8785_form(document):
    assert content_hash(document) == hashlib.sha256(rfc8785.dumps(document)).hexdigest()


@given(documents)
@settings(max_examples=300)
def test_compact_json_reads_as_it_does_with_spaces(document):
    compact = orjson.dumps(document)
    assert repr(parse(compact)) == repr(parse(b" " + compact)) == repr(document)


def test_keys_beyond_the_basic_plane_sort_by_utf_16():
    document = {"\uff5e": 1, "\U0001f600": 2}
    expected = '{"\U0001f600":2,"\uff5e":1}'.encode()
    assert content_hash(document) == hashlib.sha256(expected).hexdigest()


def test_one_and_one_point_zero_hash_alike():
    assert content_hash({"n": 1}) == content_hash({"n": 1.0}) != content_hash({"n": True})


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("9007199254740993", 9007199254740993),
        ("1.10", 1.1),
        ("0.10000000000000001", 0.1),
        ("1E2", 100.0),
        ("-0.00", 0.0),
        ('"\\ud83d\\ude00"', "\U0001f600"),
        ("\ufeff[]", []),
    ],
)
def test_what_can_be_carried_exactly_is(text, value):
    read = parse(text.encode())
    assert (read, type(read)) == (value, type(value))


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b'{"a": 1,', "not JSON at line 1"),
        (b'{"a": {"b": 1, "b": 2}}', "duplicate key"),
        (b'{"a":{"b":1,"b":1}}', "duplicate key"),
        (b"[NaN]", "NaN"),
        (b'"\\ud800"', "lone surrogate"),
        (b'{"\\udc00": 1}', "lone surrogate"),
        (b'"\xed\xa0\x80"', "not UTF-8"),
        (b"18446744073709551616", "exactly"),
        (b"9007199254740993.0", "exactly"),
        (b"0.1234567890123456789012", "exactly"),
        (b"1e400", "exactly"),
        (b"1e-400", "exactly"),
        (b"1e-99999999999999999999999999", "exactly"),
        pytest.param(b"9" * 100_000, "exactly", id="many digits"),
        pytest.param(b"[" * 129 + b"]" * 129, "limit of 128", id="just too deep"),
        pytest.param(b"[" * 100_000, "limit of 128", id="far too deep"),
    ],
)
def test_what_cannot_is_refused_by_name(raw, cause):
    with pytest.raises(DocumentError, match=cause):
        parse(raw)


def test_a_contract_document_nests_32_deep_and_holds_53_bit_integers():
    check_contract(parse("[" * 32 + "9007199254740991" + "]" * 32))
    with pytest.raises(DocumentError, match="limit of 32"):
        check_contract(parse("[" * 33 + "]" * 33))
    with pytest.raises(DocumentError, match="2\\^53"):
        check_contract([-(2**53)])


def test_compact_json_with_many_objects_is_read_once(monkeypatch):
    monkeypatch.delattr("dd_sdk.documents._parse_strictly")
    records = [{"id": n} for n in range(200)]
    assert parse(orjson.dumps(records)) == records
    assert parse(b"[" * 128 + b"]" * 127 + b",[]]")
    with pytest.raises(DocumentError, match="deeper than the limit of 128"):
        parse(b"[" * 129 + b"]" * 129)
