"""CEL means what its specification says, on facts as JSON brings them."""

import random
import struct
from datetime import datetime, timedelta, timezone

import pytest

from dd_harness.domain.expressions import Unevaluable, check, evaluate, fields, variables
from dd_harness.domain.profile import Profile

NOW = datetime(2030, 1, 5, 0, 30, 0, 250_000, timezone(timedelta(hours=2)))


def value_of(source, **given):
    check(source, ("input", "now"))
    return evaluate(source, {"input": given, "now": NOW})


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("size('é日😀')", 3),
        ("[{'a': 1}, {'b': 2}].exists(x, x.b == 2)", True),
        ("[{'a': 1}, {'b': 2}].all(x, x.b == 3)", False),
        ("[[1u], [2u]].map(x, x[0] + 1u)", [2, 3]),
        ("[1, 2].existsOne(x, x > 1) && [1, 2].exists_one(x, x > 1)", True),
        ("1 < 1.5 && '30' != 30 && 1 in (([1]))", True),
        ("bool('true') && string(false) == 'false' && size(b'ab') == 2", True),
        ("1e3 == 1000.0 && 0x1F == 31 && .5 < 1.0e0", True),
        ("'É'.lowerAscii() + 'é'.upperAscii() + ' a\\n'.trim()", "Ééa"),
        ("'é'.matches(r'^\\pL$') && !'é'.matches(r'\\w')", True),
        ("'[1].map(x, x)' // .all(y,", "[1].map(x, x)"),
        (r"r'C:\dir\' + string(bR'''\''')", "C:\\dir\\\\"),
        ("string(now)", "2030-01-04T22:30:00.250Z"),
        ("[now.getHours(), now.getHours('Asia/Kolkata'), now.getHours('-02:30')]", [22, 4, 20]),
        ("now - duration('1h30m') == timestamp('2030-01-04T21:00:00.25Z')", True),
    ],
)
def test_an_expression_gives_what_the_specification_says(source, expected):
    assert value_of(source) == expected


TABLE = "".join(f"input.n == {n} ? 'a:{n}?' : " for n in range(100)) + "'none'"


@pytest.mark.parametrize(
    ("source", "n", "expected"),
    [
        ("+".join(["1"] * 2000), 0, 2000),
        (
            " + ".join(f"'{n}+' // a, b\n" for n in range(50)),
            0,
            "+".join(map(str, range(50))) + "+",
        ),
        ("100" + " - input.n + 2 * -input.n" * 40 + " == -20 && 1 in [1]", 1, True),
        ("{'k': " + "25e-2 + " * 40 + "1e+1, 'l': [1,]}", 0, {"k": 20.0, "l": [1]}),
        ("[1, 2].map(x, " + "(x > input.n ? 1 : 0) + " * 40 + "x)", 1, [1, 42]),
        *((TABLE, n, f"a:{n}?") for n in (0, 49, 50, 99)),
        (f"{{'k': {TABLE}}}.k", 100, "none"),
        ("input.n == 1 ? 1 : " + "input.absent ? 2 : " * 40 + "3", 1, 1),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_long_chain_runs(source, n, expected):
    assert value_of(source, n=n) == expected


def test_a_long_chain_of_choices_does_not_pass_over_an_error():
    with pytest.raises(Unevaluable, match="'absent' is missing"):
        value_of("input.absent ? 1 : " + "true ? 2 : " * 40 + "3")


def test_a_null_character_hides_nothing_from_a_rule():
    text = "fine\0secret"
    assert value_of("input.text.contains('secret') && input.text != 'fine'", text=text)
    assert value_of("input.l.filter(x, x.endsWith('secret'))", l=[text]) == [text]
    with pytest.raises(Unevaluable, match=r"U\+0000"):
        value_of("input.m.all(k, k == 'fine')", m={text: 1})


def test_a_map_is_walked_and_given_back_in_the_order_of_its_keys():
    keys = [f"k{n:02}" for n in range(40)]
    mixed = dict.fromkeys(random.Random(1).sample(keys, len(keys)), 1)
    assert value_of("input.m.map(k, k)", m=mixed) == keys
    assert value_of("[input.m].map(m, m . filter (k, true))", m=mixed) == [keys]
    assert list(value_of("[input.m]", m=mixed)[0]) == keys
    assert value_of("{'b': 0, 3: 0, 'a': 0, 1: 0}.map(k, k)") == [1, 3, "a", "b"]
    assert value_of("input.l.map(x, x)", l=[3, [2], 1]) == [3, [2], 1]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("input.absent", "the fact 'absent' is missing"),
        ("input.m[input.text]", "a fact that it needs is missing"),
        ("input.text > 1", "not of the type"),
        ("input.text.all(x, true)", "not of the type"),
        ("int(input.text)", "met an error"),
        ("timestamp(input.text)", "met an error"),
    ],
)
def test_an_error_names_its_cause_and_no_value(source, cause):
    with pytest.raises(Unevaluable, match=cause) as error:
        value_of(source, text="Secret", m={})
    assert "Secret" not in str(error.value)


def test_a_caller_s_time_zone_is_a_name_and_never_a_path(tmp_path):
    fixed = struct.pack(">4s16x6llBB4s", b"TZif", 0, 0, 0, 0, 1, 4, 3600, 0, 0, b"ONE")
    (tmp_path / "zone").write_bytes(fixed)
    assert value_of("now.getHours(input.zone)", zone="Asia/Tokyo") == 7
    for zone in (f"{tmp_path}/zone", f"../../../../..{tmp_path}/zone", "Asia", "Nowhere", ""):
        with pytest.raises(Unevaluable):
            value_of("now.getHours(input.zone)", zone=zone)
        assert value_of("now.getHours(input.zone) > 0 || true", zone=zone)


def test_what_an_expression_reads_is_known_beforehand():
    source = "has(input.a) && input.b.all(x, x.c in (parts)) && type(1u) == uint && b'now' != b''"
    assert (variables(source), fields(source, "input")) == ({"input", "parts"}, {"a", "b"})
    assert value_of("input.`a-b` + input.c", **{"a-b": 1, "c": 2}) == 3


def profile_with(*rules):
    listed = [{"id": str(n), "then": "deny", "reason": "No.", **r} for n, r in enumerate(rules)]
    given = {"profile_id": "p", "version": "1", "agents": {"a": "advise"}, "rules": listed}
    return Profile.model_validate(given)


def test_a_stored_profile_opens_though_a_rule_is_too_deep_to_run():
    (rule,) = profile_with({"when": "1 * " * 40 + "1 > 0"}).rules
    with pytest.raises(Unevaluable, match="group a long chain in brackets"):
        evaluate(rule.when, {})


def test_an_agent_has_the_rules_that_cover_it_in_their_order():
    covers = [{"agents": ["b"]}, {}, {"on": "result"}, {"agents": ["b", "a"]}]
    profile = profile_with(*({"when": "true", **more} for more in covers))
    for _ in range(2):
        assert [rule.id for rule in profile.rules_for("request", "a")] == ["1", "3"]
        assert [rule.id for rule in profile.rules_for("result", "a")] == ["2"]
    assert profile == profile_with(*({"when": "true", **more} for more in covers))
