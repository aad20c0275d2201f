"""The account of a release is whole, tells any two apart, and flags what loosens a safeguard."""

import json
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dd_harness.domain.profile import Profile
from dd_harness.ledger.manifests import Manifest
from dd_harness.releases.differences import account

DENY = {"id": "no", "when": "true", "then": "deny", "reason": "No."}
REFER = DENY | {"id": "ask", "then": "refer"}
ALLOW = DENY | {"id": "yes", "then": "allow"}
CEILING = {"exceptions": {"max_days": 3, "max_uses": 3}}
BUDGET = {"per": "principal", "window": "day", "calls": 9}
GUARD = {"agent": "g", "on": "input"}
LONG = "word " * 200


def tool(description):
    return {
        "digest": description,
        "version": None,
        "tool": json.dumps({"description": description}),
    }


CHOICES = {
    "profile.rules": [
        *([], [DENY], [DENY, ALLOW], [ALLOW, DENY], [ALLOW, REFER, DENY], [REFER, ALLOW, DENY]),
        *([DENY | CEILING], [DENY | {"reason": "Never."}], [DENY | {"mode": "observe"}]),
        *([DENY | {"instead": f"{LONG}{end}"}] for end in "ab"),
    ],
    "profile.roles": [
        {},
        {"auditor": ["a", "b"]},
        {"auditor": ["b", "a"]},
        {"auditor": ["a", "a"]},
    ],
    "profile.actions_requiring_approval": [[], ["advise"], ["x", "advise"], ["advise", "x"]],
    "profile.budgets": [[], [BUDGET], [BUDGET | {"money": {"EUR": 2}}], [BUDGET, BUDGET]],
    "profile.privacy": [{}, {"stored": "redact"}, {"stored": {"binary": "refuse"}}],
    "profile.effective": [{}, {"until": "2030-01-01"}, {"until": "2031-01-01"}],
    "profile.assessor": [None, {"agent": "g", "action_classes": ["advise"]}],
    "profile.denial_circuit": [{}, {"enabled": False}, {"in_a_row": 9, "cool_down_s": 5}],
    "terms.claims": ["mark", "refer", "withhold", "off"],
    "terms.sources": [None, [], ["s"]],
    "terms.tools": [{}, {"t.x": "read"}, {"t.x": "write"}],
    "terms.guards": [[], [GUARD], [GUARD | {"mode": "observe"}]],
    "terms.risk": [None, 0, 0.5],
    "agent.key": [None, {"env": "A"}, {"env": "B"}],
    "agent.traced": [None, "true", "false"],
    "agent.boundary": [None, "external"],
    "agents.more": [[], [{"name": "b", "url": "u"}], [{"name": "b", "url": "u", "grant": "true"}]],
    "pin.tenants": [None, ["n"], ["n", "s"]],
    "pin.snapshot_refs": [["s"], ["s", "t"], ["t", "s"]],
    "pin.sha256": ["0" * 64, "1" * 64],
    "models.targets": [[], *([{"name": "m", "system": f"{LONG}{end}"}] for end in "ab")],
    "tools.servers": [[], *([{"name": "t", "command": ["x"], "env": {"A": v}}] for v in "ab")],
    "whole.code": [{}, {"m": "a" * 64}, {"m": "b" * 64}],
    "whole.workflows": [{}, *({"w": {"steps": [{"id": step}]}} for step in (1, True))],
    "whole.cards": [{}, {"t.x": tool("a")}, {"t.x": tool("b")}],
}


def configured(chosen):
    parts = {place.partition(".")[0]: {} for place in CHOICES}
    for place, value in chosen.items():
        part, _, key = place.partition(".")
        parts[part] |= {} if value is None else {key: value}
    terms = {"action_class": "advise"} | parts["terms"]
    profile = {"profile_id": "p", "version": 1, "agents": {"a": terms}} | parts["profile"]
    agents = [{"name": "a", "url": "u"} | parts["agent"], *parts["agents"].get("more", ())]
    return Manifest(
        profile=Profile.model_validate(profile).document,
        agents={"agents": agents},
        sources={"sources": [{"snapshot_refs": ["s"], "sha256": "0" * 64} | parts["pin"]]},
        models={"targets": []} | parts["models"],
        tools={"servers": []} | parts["tools"],
        **{"code": {}, "workflows": {}} | parts["whole"],
    )


ANY = st.fixed_dictionaries({place: st.sampled_from(some) for place, some in CHOICES.items()})


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(ANY, ANY, st.sampled_from(sorted(CHOICES)), st.booleans())
def test_configurations_that_differ_never_have_an_empty_or_equal_account(was, now, place, near):
    old = configured(was)
    rivals = [configured((was if near else now) | {place: value}) for value in CHOICES[place]]
    accounts = [account(old, new, None).statements for new in rivals]
    for new, said in zip(rivals, accounts, strict=True):
        assert bool(said) == (new.hash != old.hash)
        assert not any("way in which it is written" in one for one in said)
    assert all(one != other for one, other in combinations(accounts, 2))


@pytest.mark.parametrize(
    ("place", "strict", "loose"),
    [
        ("profile.rules", [DENY], []),
        ("profile.rules", [DENY], [ALLOW, DENY]),
        ("profile.rules", [DENY, ALLOW], [ALLOW, DENY]),
        ("profile.rules", [DENY, REFER], [REFER, DENY]),
        ("profile.rules", [DENY], [DENY | CEILING]),
        ("profile.rules", [DENY], [DENY | {"mode": "observe"}]),
        ("profile.rules", [DENY], [DENY | {"agents": ["a"]}]),
        ("profile.rules", [DENY], [DENY | {"then": "refer"}]),
        ("profile.actions_requiring_approval", ["advise"], []),
        ("profile.roles", {}, {"publisher": ["eve"]}),
        ("profile.budgets", [BUDGET], [BUDGET | {"calls": 10}]),
        ("profile.privacy", {"stored": "refuse"}, {"stored": {"email": "redact"}}),
        ("profile.effective", {"until": "2030-01-01"}, {}),
        ("profile.denial_circuit", {}, {"enabled": False}),
        ("profile.assessor", None, {"agent": "g", "action_classes": ["advise"]}),
        ("terms.claims", "withhold", "mark"),
        ("terms.identifiers", "enforce", "off"),
        ("terms.review_results", True, False),
        ("terms.sources", ["s"], None),
        ("terms.tools", {}, {"t.x": "read"}),
        ("terms.guards", [GUARD], [GUARD | {"mode": "observe"}]),
        ("terms.max_tool_calls", 1, 2),
        ("agent.key", None, {"env": "A"}),
        ("agent.traced", None, "true"),
        ("agent.boundary", "external", None),
        ("pin.tenants", ["n"], None),
        ("pin.identifiers", ["doi"], None),
        ("tools.servers", [], [{"name": "t", "command": ["x"]}]),
    ],
)
def test_a_change_is_flagged_in_the_direction_that_loosens_and_not_back(place, strict, loose):
    strict, loose = configured({place: strict}), configured({place: loose})
    assert account(strict, loose, None).loosens
    assert account(loose, strict, None).loosens == []


def test_a_rule_is_told_with_its_place_its_ceiling_and_what_it_disables():
    old, first, last = (
        configured({"profile.rules": rules})
        for rules in ([DENY], [ALLOW, DENY], [DENY, REFER | CEILING, ALLOW])
    )
    assert account(old, first, None).loosens == [
        "the rule yes is rule 1 of 2, so what it allows never reaches no"
    ]
    harmless = account(old, last, None)
    assert harmless.loosens == []
    assert "as rule 2 of 3" in harmless.statements[0]
    assert harmless.statements[0].endswith("admits exceptions of 3 days and 3 uses")


def test_a_tool_that_loses_its_approval_is_said_to():
    gated = {"profile.actions_requiring_approval": ["delete"]}
    old, new = (configured(gated | {"terms.tools": {"t.x": one}}) for one in ("delete", "delet"))
    assert "a's tool t.x no longer needs approval" in account(old, new, None).loosens
