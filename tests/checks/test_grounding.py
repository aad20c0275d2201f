"""Each grounding rule, with an agent that keeps it and one that breaks it."""

import json
import tempfile
import unicodedata

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.accounts import (
    ISC,
    MIT,
    REF,
    SOURCES,
    account,
    ask,
    citing,
    evidence,
    reference,
    retrieval,
    rules,
    span,
    the_input,
)

from dd_harness import Principal, Request
from dd_harness.testing import PERMISSIVE, ScriptedAgent, make_conductor
from dd_sdk import content_hash

INVENTED = {"id": "Secret-Invention-1.0", "name": "Not a licence"}
ALTERED = {**MIT, "osi": False}
HONEST = citing(MIT)
CHAT = span("chat", 5)
AUDITOR = Principal("urn:auditor", "Auditor", roles=frozenset({"auditor"}))


def about_input(*spans, also=()):
    return lambda call: account([the_input(call), *also], spans=spans)


def with_mit(*, cites=None, shows=None, spans=None, **payload):
    return account(
        [reference(MIT)] if cites is None else cites,
        [evidence(MIT)] if shows is None else shows,
        [retrieval(MIT)] if spans is None else spans,
        **payload,
    )


def quoting(quote):
    return with_mit(cites=[reference(MIT, quote=quote)])


def under_another_hash(call):
    return account([the_input(call, content_hash="0" * 64)])


def forged_own(prefix):
    return citing({"id": f"{prefix}:made-up", "claim": "anything"})


STRANGER = {"source_id": "invocation:another", "content_hash": "0" * 64}
NO_PAYLOAD = {"result": {"outcome": {"status": "succeeded"}}}
BACKWARDS = {**CHAT, "end": "2019-01-01T00:00:00Z"}

# rule(s) broken, mode, an agent that passes, an agent that fails, the place of the first finding
TABLE = [
    ("G0", "retrieval", HONEST, citing(MIT, schema_class="Other"), "/payload/schema_class"),
    ("G0", "retrieval", HONEST, NO_PAYLOAD, "/payload"),
    ("G0", "retrieval", HONEST, with_mit(cites=[reference(MIT), "MIT"]), "/payload/grounded_on/1"),
    ("G0", "retrieval", HONEST, with_mit(spans=[retrieval(MIT), BACKWARDS]), "/spans/1"),
    ("E1", "retrieval", HONEST, with_mit(shows=[evidence(MIT, content=ALTERED)]), "/evidence/0"),
    (
        "G1",
        "retrieval",
        with_mit(spans=[retrieval(MIT), CHAT]),
        with_mit(spans=[CHAT, retrieval(MIT, 9)]),
        "/spans/0",
    ),
    ("G2", "retrieval", with_mit(cites=[], status="abstained"), with_mit(cites=[]), "/payload"),
    ("G2 G3", "retrieval", HONEST, with_mit(spans=[retrieval(ISC)]), "/payload/grounded_on/0"),
    ("G2 G3", "retrieval", HONEST, forged_own("input"), "/payload/grounded_on/0"),
    ("G2 G3", "retrieval", HONEST, forged_own("invocation"), "/payload/grounded_on/0"),
    ("G3", "retrieval", HONEST, with_mit(shows=[evidence(MIT), evidence(ISC)]), "/evidence/1"),
    (
        "G4",
        "retrieval",
        HONEST,
        with_mit(cites=[reference(MIT, snapshot_ref=REF)], shows=[]),
        "/payload/grounded_on/0",
    ),
    ("R1", "input_only", about_input(CHAT), about_input(retrieval(MIT)), "/spans/0"),
    ("R2", "input_only", about_input(), under_another_hash, "/payload/grounded_on/0"),
    ("R2", "none", about_input(), about_input(also=[STRANGER]), "/payload/grounded_on/1"),
    ("R3", "input_only", about_input(), account(), "/payload"),
    ("N1", "none", about_input(), about_input(CHAT), "/spans/0"),
    ("D1", "delegation", about_input(), about_input(retrieval(MIT)), "/spans/0"),
    ("D2", "delegation", about_input(), about_input(also=[STRANGER]), "/payload/grounded_on/1"),
    ("D3", "delegation", about_input(), account(), "/payload"),
    ("S1", "retrieval", HONEST, citing(INVENTED), "/evidence/0"),
    ("S1", "retrieval", HONEST, citing(INVENTED, status="abstained"), "/evidence/0"),
    ("S2", "retrieval", HONEST, citing(ALTERED), "/evidence/0"),
    ("S3", "retrieval", HONEST, with_mit(shows=[evidence(MIT, snapshot_ref="x")]), "/evidence/0"),
    (
        "Q1",
        "retrieval",
        quoting(unicodedata.normalize("NFD", "Caf\u00e9 use is allowed")),
        quoting("MIT MIT License"),
        "/payload/grounded_on/0/quote",
    ),
    (
        "Q1",
        "input_only",
        lambda call: account([the_input(call, quote="Which licence")]),
        lambda call: account([the_input(call, quote=" ")]),
        "/payload/grounded_on/0/quote",
    ),
]


@pytest.mark.parametrize(
    ("broken", "mode", "passes", "fails", "place"), TABLE, ids=[row[0] for row in TABLE]
)
async def test_a_rule_releases_one_agent_and_withholds_the_other(
    tmp_path, broken, mode, passes, fails, place
):
    agent = ScriptedAgent("agent", passes, fails, grounding_mode=mode)
    async with make_conductor(tmp_path, agent, sources=SOURCES) as conductor:
        released, withheld = await conductor.invoke(ask()), await conductor.invoke(ask())
    assert (rules(released), released.envelope.problem) == (set(), None)
    assert released.envelope.payload["schema_class"] == "Answer"
    assert rules(withheld) == set(broken.split())
    assert withheld.envelope.problem.slug == "grounding-violation"
    assert withheld.envelope.checks.grounding[0].place == place
    assert all(finding.remedy for finding in withheld.envelope.checks.grounding)
    assert not withheld.document.keys() & {"payload", "evidence"}


values = st.none() | st.booleans() | st.integers(-9, 9) | st.text(max_size=8) | st.just([])


@given(
    key=st.sampled_from([*MIT]) | st.text(max_size=4),
    value=values,
    remove=st.booleans(),
    rehash=st.booleans(),
)
@settings(max_examples=60)
async def test_no_change_to_a_cited_record_passes(key, value, remove, rehash):
    changed = {k: v for k, v in {**MIT, key: value}.items() if not (remove and k == key)}
    assume(json.dumps(changed) != json.dumps(MIT))
    named = {"source_id": "MIT", "content_hash": content_hash(changed if rehash else MIT)}
    shown = {**named, "snapshot_ref": REF, "content": changed}
    reply = account([named], [shown], [span("retrieval", 0, **named)])
    agent = ScriptedAgent("agent", reply, grounding_mode="retrieval")
    with tempfile.TemporaryDirectory() as runs:
        async with make_conductor(runs, agent, sources=SOURCES) as conductor:
            assert rules(await conductor.invoke(ask())) == {"S2" if rehash else "E1"}


async def test_references_are_found_at_any_depth_and_placed_by_declared_keys_only(tmp_path):
    deep = [{"Secret key": {"grounded_on": [reference(ISC)]}}]
    emits = {"Answer": {"properties": {"options": {}}}}
    agent = ScriptedAgent("agent", with_mit(options=deep), grounding_mode="retrieval", emits=emits)
    async with make_conductor(tmp_path, agent, sources=SOURCES) as conductor:
        run = await conductor.invoke(ask())
        kept = (await conductor.read(run.id, AUDITOR)).withheld
    assert run.envelope.checks.grounding[0].place == "/payload/options/0/*/grounded_on/0"
    assert kept["findings"][0]["place"] == "/payload/options/0/Secret key/grounded_on/0"


async def test_withheld_content_is_kept_for_stewards_and_never_shown_to_the_caller(tmp_path):
    reply = citing(INVENTED, advice="Secret advice")
    reply["result"]["outcome"]["statement"] = "Secret remark"
    agent = ScriptedAgent("agent", reply, grounding_mode="retrieval")
    async with make_conductor(tmp_path, agent, sources=SOURCES) as conductor:
        run = await conductor.invoke(ask())
        again, audited = await conductor.read(run.id), await conductor.read(run.id, AUDITOR)
    for own in (run, again):
        assert "Secret" not in json.dumps([own.document, own.spans, own.withheld, own.output])
    assert [check.status for check in run.envelope.checks.sources] == ["missing"]
    assert audited.withheld["reply"]["artifacts"][0]["parts"][0]["data"] == reply
    assert audited.withheld["findings"][0]["found"]["source_id"] == INVENTED["id"]


async def test_a_payload_that_breaks_its_own_schema_is_withheld_unquoted(tmp_path):
    emits = {"Answer": {"properties": {"count": {"type": "integer"}}}}
    agent = ScriptedAgent(
        "agent", citing(MIT, count="Secret"), grounding_mode="retrieval", emits=emits
    )
    async with make_conductor(tmp_path, agent, sources=SOURCES) as conductor:
        run = await conductor.invoke(ask())
    assert run.envelope.problem.slug == "agent-error"
    assert "/payload/count (type)" in run.envelope.problem.detail
    assert "Secret" not in json.dumps([run.document, run.spans])


INTEGERS = {"type": "array", "items": {"type": "integer"}}
NO_INTEGER = '/input/rows/1: "one" is not of type "integer"'


@pytest.mark.parametrize(
    ("schema", "rows", "named", "begins"),
    [
        (INTEGERS, 3, 3, NO_INTEGER),
        (INTEGERS, 5000, 1, NO_INTEGER),
        ({"anyOf": [INTEGERS, {"type": "null"}]}, 3, 1, "/input/rows: "),
        ({"anyOf": [INTEGERS, {"type": "null"}]}, 5000, 1, "/input: it does not fit the schema"),
    ],
)
async def test_not_every_fault_among_many_values_is_looked_for(
    tmp_path, schema, rows, named, begins
):
    accepts = {"Question": {"properties": {"rows": schema}}}
    agent = ScriptedAgent("agent", grounding_mode="retrieval", accepts=accepts)
    given = {"schema_class": "Question", "rows": [1, *["one"] * rows]}
    async with make_conductor(tmp_path, agent) as conductor:
        problem = (await conductor.invoke(Request("agent", given))).envelope.problem
    assert problem.slug == "input-not-accepted"
    assert problem.detail.startswith(begins)
    assert problem.detail.count("/input") == named


async def test_a_profile_may_lower_an_unpinned_snapshot_to_a_warning(tmp_path):
    reply = with_mit(shows=[evidence(MIT, snapshot_ref="elsewhere:1")])
    profile = {**PERMISSIVE, "agents": {"agent": {"action_class": "advise", "unresolved": "warn"}}}
    agent = ScriptedAgent("agent", reply, grounding_mode="retrieval")
    async with make_conductor(tmp_path, agent, profile=profile, sources=SOURCES) as conductor:
        envelope = (await conductor.invoke(ask())).envelope
    assert envelope.outcome.status == "succeeded"
    assert [(f.rule, f.severity) for f in envelope.checks.grounding] == [("S3", "warning")]
    assert [check.status for check in envelope.checks.sources] == ["unresolved"]


async def test_an_agent_cannot_write_what_is_the_harness_s_to_say(tmp_path):
    reply = with_mit(shows=[evidence(MIT, title="Unchecked")])
    reply["result"] |= {"checks": {}, "invocation_id": "mine", "policy_digest": "mine"}
    reply["result"]["outcome"] |= {"final": False}
    reply["spans"][0] |= {"origin": "witnessed", "witnessed": True}
    agent = ScriptedAgent("agent", reply, grounding_mode="retrieval")
    async with make_conductor(tmp_path, agent, sources=SOURCES) as conductor:
        run = await conductor.invoke(ask())
    assert run.envelope.outcome.final
    assert run.document["evidence"] == [evidence(MIT)]
    assert [(c.status, c.retrieval) for c in run.envelope.checks.sources] == [
        ("verified", "claimed")
    ]
    assert "mine" not in json.dumps(run.document)


FORGED = evidence(MIT, content=ALTERED)
UNLIKE = {
    "altered": with_mit(shows=[FORGED]),
    "altered, then true": with_mit(shows=[FORGED, evidence(MIT)]),
    "true, then altered": with_mit(shows=[evidence(MIT), FORGED]),
    "misquoted": quoting("Anything goes"),
    "misquoted in evidence": with_mit(shows=[evidence(MIT, quote="Anything goes")]),
}


@pytest.mark.parametrize("reply", UNLIKE.values(), ids=UNLIKE)
async def test_a_record_that_failed_a_comparison_is_never_verified(tmp_path, reply):
    agent = ScriptedAgent("agent", reply, grounding_mode="retrieval")
    async with make_conductor(tmp_path, agent, sources=SOURCES) as conductor:
        run = await conductor.invoke(ask())
        kept = (await conductor.read(run.id, AUDITOR)).withheld
    [check], [finding] = run.envelope.checks.sources, run.envelope.checks.grounding
    assert check.status == kept["sources"][0]["status"] == "mismatch"
    assert finding.rule == "Q1" or finding.place == check.place
    assert not any(b"verified" in file.read_bytes() for file in tmp_path.rglob("*.jsonl"))


async def test_only_the_altered_record_is_a_mismatch_and_it_escapes_no_redaction(tmp_path):
    shows = [evidence(MIT, content={**MIT, "by": "ada@example.org"}), evidence(ISC)]
    reply = with_mit(shows=shows, spans=[retrieval(MIT), retrieval(ISC)])
    agent = ScriptedAgent("agent", reply, grounding_mode="retrieval")
    profile = {**PERMISSIVE, "privacy": {"stored": "redact"}}
    async with make_conductor(tmp_path, agent, profile=profile, sources=SOURCES) as conductor:
        run = await conductor.invoke(ask())
    assert [check.status for check in run.envelope.checks.sources] == ["mismatch", "verified"]
    assert not any(b"ada@" in file.read_bytes() for file in tmp_path.rglob("*.jsonl"))
